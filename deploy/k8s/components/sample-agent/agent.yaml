apiVersion: apps/v1
kind: Deployment
metadata:
  name: sample-agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sample-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sample-agent, agent-reach/role: agent}
    spec:
      serviceAccountName: sample-agent
      # On SIGTERM an agent finishes its tasks first.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: agent-reach
          command: [python, /app/agent.py]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: REACH_ADDRESS, value: "registry.$(NAMESPACE).svc:7700"}
            - {name: REACH_TOKEN_FILE, value: /run/reach/identity/token}
            - {name: REACH_CA_FILE, value: /run/reach/tls/ca.crt}
            - {name: REACH_CERT_FILE, value: /run/reach/tls/tls.crt}
            - {name: REACH_KEY_FILE, value: /run/reach/tls/tls.key}
            - {name: READY_FILE, value: /tmp/ready}
          readinessProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: app, mountPath: /app, readOnly: true}
            - {name: identity, mountPath: /run/reach/identity, readOnly: true}
            - {name: tls, mountPath: /run/reach/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: app
          configMap: {name: sample-agent}
        # Good for the mesh alone. The kubelet renews it, and the SDK reads it again.
        - name: identity
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: agent-reach, expirationSeconds: 3600}
        - name: tls
          secret: {secretName: client, defaultMode: 0440}
        - name: tmp
          emptyDir: {sizeLimit: 16Mi}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sample-agent
automountServiceAccountToken: false
