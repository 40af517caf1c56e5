# A template, not to be applied. The provider adds a name, labels, the command, the token, ports, a probe and resources.
apiVersion: v1
kind: Pod
spec:
  serviceAccountName: node
  terminationGracePeriodSeconds: 70 # keep this at least 30 above your longest drain_timeout
  containers:
    - name: node
      image: your-image # built from deploy/Dockerfile, with your dependencies installed
      terminationMessagePolicy: FallbackToLogsOnError # so that a failed node's last words reach the head
      securityContext:
        allowPrivilegeEscalation: false
      volumeMounts:
        - { name: shm, mountPath: /dev/shm }
  volumes:
    # A container's own /dev/shm has 64 MiB, too little for PyTorch's loaders. This one grows to the memory limit.
    - name: shm
      emptyDir:
        medium: Memory
