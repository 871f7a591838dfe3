# Three nodes. docs/containers.md explains each part. First create the secret:
#
#   kubectl create secret generic lepus --from-literal=username=admin \
#     --from-literal=password="$(openssl rand -hex 16)" --from-literal=cookie="$(openssl rand -hex 32)"
#   kubectl apply -f tuning/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: lepus
data:
  20-cluster.conf: |
    cluster_name = lepus
    cluster_formation.peer_discovery_backend = k8s
    cluster_formation.target_cluster_size_hint = 3
    # The first pod founds a cluster only once it has seen that the others have none.
    cluster_formation.discovery_retry_limit = unlimited
---
# Gives each pod a name, also while it waits for the others.
apiVersion: v1
kind: Service
metadata:
  name: lepus-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: lepus }
  ports:
    - { name: cluster, port: 25672 }
---
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: lepus
spec:
  selector: { app: lepus }
  ports:
    - { name: amqp, port: 5672 }
    - { name: management, port: 15672 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lepus
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: lepus }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lepus
spec:
  replicas: 3
  serviceName: lepus-nodes
  # No pod is ready without a majority, so none may wait for another to be ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: lepus }
  template:
    metadata:
      labels: { app: lepus }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app: lepus }
      containers:
        - name: lepus
          # Build it from tuning/Dockerfile, and put the name that your registry gives it here.
          image: lepus
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          env:
            - name: POD
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
            - name: RABBITMQ_NODENAME
              value: lepus@$(POD).lepus-nodes.$(NAMESPACE)
            - name: RABBITMQ_ERLANG_COOKIE
              valueFrom: { secretKeyRef: { name: lepus, key: cookie } }
            - name: RABBITMQ_DEFAULT_USER
              valueFrom: { secretKeyRef: { name: lepus, key: username } }
            - name: RABBITMQ_DEFAULT_PASS
              valueFrom: { secretKeyRef: { name: lepus, key: password } }
          ports:
            - { name: amqp, containerPort: 5672 }
            - { name: management, containerPort: 15672 }
            - { name: metrics, containerPort: 15692 }
            - { name: cluster, containerPort: 25672 }
          # This answers from the start, however long the node waits for its peers or reads its disk.
          livenessProbe:
            httpGet: { path: /api/node/startup, port: management }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /api/health/checks/ready-to-serve-clients, port: management }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - lepus ctl check_running || exit 0; lepus ctl await_online_quorum_plus_one --timeout 120; lepus ctl drain
          volumeMounts:
            - { name: data, mountPath: /var/lib/rabbitmq }
            - { name: config, mountPath: /etc/rabbitmq/conf.d }
      volumes:
        - name: config
          configMap: { name: lepus }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
