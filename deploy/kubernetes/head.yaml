# Gives each head a name that outlasts its pod, so that nodes find the heads even if both are replaced.
apiVersion: v1
kind: Service
metadata:
  name: head
  namespace: actors
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: head
---
# HTTP and gRPC. Every head's pod and every node's serves all the deployments.
apiVersion: v1
kind: Service
metadata:
  name: serve
  namespace: actors
spec:
  selector:
    runtime/cluster: demo # the `cluster` of cluster.toml
  ports:
    - name: http
      port: 8000
      targetPort: http
      appProtocol: http
    - name: grpc
      port: 9000
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: head
  namespace: actors
spec:
  minAvailable: 1
  # Broken deployments can make both pods unready, which must not block the draining of a machine.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app: head
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: head
  namespace: actors
spec:
  serviceName: head
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: head
  template:
    metadata:
      labels:
        app: head
        runtime/cluster: demo
    spec:
      serviceAccountName: head
      # A head that listens on every address gives out its host name, so other pods must be able to resolve that.
      setHostnameAsFQDN: true
      terminationGracePeriodSeconds: 130
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app: head
      containers:
        - name: head
          image: your-image # built from deploy/Dockerfile
          command: [runtime, start, --block]
          args:
            - --config=/config/cluster.toml
            - --host=0.0.0.0 # with loopback, which `kubectl port-forward` dials. On IPv6, write "--host=::"
            - --port=7420
            - --dashboard-port=7480
            - --http-port=8000
            - --grpc-port=9000
            # No work runs in this pod, so an eviction interrupts none.
            - --cpus=0
            - '--resources={"GPU": 0, "memory": 0}'
            - '--labels={"runtime/dedicated": "head"}'
          env:
            - name: RUNTIME_HOME
              value: /state/home
            - name: RUNTIME_TOKEN
              valueFrom:
                secretKeyRef:
                  name: runtime-token
                  key: token
            - name: DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: runtime-store
                  key: url
            - name: NVIDIA_VISIBLE_DEVICES # NVIDIA's images would show this pod the host's GPUs
              value: void
          ports:
            - { name: head, containerPort: 7420 }
            - { name: dashboard, containerPort: 7480 }
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 9000 }
          # The head's own process serves the dashboard, whether it leads or not, and even with Postgres down.
          startupProbe:
            httpGet: { path: /, port: dashboard }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /, port: dashboard }
            periodSeconds: 10
            timeoutSeconds: 5
          # The pod's node starts only once its head leads or stands by.
          readinessProbe:
            httpGet: { path: /-/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            requests:
              cpu: 1
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: config, mountPath: /config }
            - { name: state, mountPath: /state }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: config
          configMap:
            name: runtime-config
        # All that a successor needs is in Postgres. This holds logs and caches.
        - name: state
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
