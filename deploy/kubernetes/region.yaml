# Runs one region and its NATS server, with permission to create pods in this cluster as rented nodes.
# Before you apply it, set `image` in all three places, and set the Service's `port` to the port that
# `sunward init` printed. See docs/operating/providers.md.
apiVersion: v1
kind: Namespace
metadata:
  name: sunward
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sunward-region
  namespace: sunward
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sunward-region
  namespace: sunward
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list]
  # The region stores the login of each rented node in a Secret, which its pod owns.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sunward-region
  namespace: sunward
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sunward-region
subjects:
  - kind: ServiceAccount
    name: sunward-region
    namespace: sunward
---
apiVersion: v1
kind: Service
metadata:
  name: sunward-nats
  namespace: sunward
spec:
  selector:
    app.kubernetes.io/name: sunward-region
  ports:
    - name: nats
      port: 7452
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sunward-region
  namespace: sunward
spec:
  # A region is a single process, so it must not have more than one replica.
  replicas: 1
  serviceName: sunward-nats
  selector:
    matchLabels:
      app.kubernetes.io/name: sunward-region
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sunward-region
    spec:
      serviceAccountName: sunward-region
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      initContainers:
        # A Secret cannot hold folders, so this container unpacks the region's folder from an archive.
        - name: unpack
          image: sunward:local
          command: [tar, -C, /site, -xzf, /packed/site.tgz, --strip-components=1]
          volumeMounts:
            - { name: packed, mountPath: /packed, readOnly: true }
            - { name: site, mountPath: /site }
      containers:
        - name: nats
          image: sunward:local
          args: [nats-server, -c, nats.conf]
          workingDir: /site
          volumeMounts:
            - { name: site, mountPath: /site, readOnly: true }
        - name: region
          image: sunward:local
          args: [sunward, region, --site, /site, --dir, /state/region]
          volumeMounts:
            - { name: site, mountPath: /site, readOnly: true }
            - { name: state, mountPath: /state }
      volumes:
        - name: packed
          secret:
            secretName: sunward-site
            defaultMode: 0440
        - name: site
          emptyDir:
            medium: Memory
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
