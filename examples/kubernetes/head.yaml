# Gives the head a name that outlasts its pod's address, so that nodes find it again after a crash.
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
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: head
  namespace: actors
spec:
  serviceName: head
  replicas: 1
  selector:
    matchLabels:
      app: head
  template:
    metadata:
      labels:
        app: head
    spec:
      serviceAccountName: head
      terminationGracePeriodSeconds: 130
      containers:
        - name: head
          image: your-image # with trio-actors[kubernetes] installed
          command: [runtime, start, --block]
          args:
            - --config=/config/cluster.toml
            - --host=head-0.head.actors.svc.cluster.local
            - --cpus=0 # keeps work that reserves a CPU off this pod
          env:
            - name: RUNTIME_HOME
              value: /state/home
            - name: RUNTIME_TOKEN
              valueFrom:
                secretKeyRef:
                  name: runtime-token
                  key: token
          resources:
            requests:
              cpu: 1
              memory: 1Gi
          volumeMounts:
            - name: config
              mountPath: /config
            - name: state
              mountPath: /state
      volumes:
        - name: config
          configMap:
            name: runtime-config
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
