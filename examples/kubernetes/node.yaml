# A template, not to be applied. The provider adds a name, labels, the command, the token and resources.
apiVersion: v1
kind: Pod
spec:
  serviceAccountName: node
  terminationGracePeriodSeconds: 70 # a node drains for up to 60
  containers:
    - name: node
      image: your-image # with trio-actors and your dependencies installed
      terminationMessagePolicy: FallbackToLogsOnError # so that a failed node's last words reach the head
      securityContext:
        allowPrivilegeEscalation: false
