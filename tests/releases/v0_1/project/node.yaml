apiVersion: v1
kind: Pod
spec:
  containers:
    - name: node
      image: demo
