# Merged into the Deployment of each of the five services.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-service
spec:
  # Gives agents time to attach to a new replica before the next old one stops.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {agent-reach/role: service}
    spec:
      # The pause below, then at most 10 s in which a service hands its work over.
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {agent-reach/role: service}
          matchLabelKeys: [app.kubernetes.io/name]
      containers:
        - name: service
          image: agent-reach
          ports:
            - {name: api, containerPort: 7700}
            - {name: metrics, containerPort: 9090}
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # Not a DNS name: caches would hide a new pod for up to a minute.
            - name: REACH_ADVERTISE_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: REACH_ADDRESS
              value: registry.$(NAMESPACE).svc:7700
          startupProbe:
            httpGet: {scheme: HTTPS, port: metrics, path: /healthz}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {scheme: HTTPS, port: metrics, path: /healthz}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {scheme: HTTPS, port: metrics, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # Until every node has stopped sending new connections here.
            preStop:
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: own, mountPath: /run/reach/own, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
