# docs/observability.md says what to do for each alert. `namespace` keeps meshes apart, and may be
# absent.
groups:
  - name: agent-reach-recording
    rules:
      - record: skill_outcome:reach_tasks:rate5m
        expr: sum by (namespace, skill, outcome) (rate(reach_task_duration_seconds_count[5m]))
      - record: skill:reach_tasks:rate5m
        expr: sum without (outcome) (skill_outcome:reach_tasks:rate5m)
      - record: skill:reach_task_failures:ratio5m
        expr: >-
          sum without (outcome) (skill_outcome:reach_tasks:rate5m{outcome="failed"})
          / (skill:reach_tasks:rate5m > 0)
      - record: skill:reach_task_duration_seconds:p95_5m
        expr: >-
          histogram_quantile(0.95, sum by (namespace, skill, le)
          (rate(reach_task_duration_seconds_bucket{outcome="succeeded"}[5m]))) >= 0
      - record: agent:reach_sla_misses:ratio5m
        expr: >-
          sum by (namespace, agent) (rate(reach_sla_attempts_total{result="missed"}[5m]))
          / (sum by (namespace, agent) (rate(reach_sla_attempts_total[5m])) > 0)

  - name: agent-reach-services
    rules:
      - alert: ReachServiceDown
        # The first part tells meshes apart; the rest finds a service that was never seen.
        expr: >-
          (group by (namespace, component) (max_over_time(reach_ready[6h]))
          unless group by (namespace, component) (reach_ready == 1))
          or on (component) absent(reach_ready{component="registry"})
          or on (component) absent(reach_ready{component="router"})
          or on (component) absent(reach_ready{component="executor"})
          or on (component) absent(reach_ready{component="audit"})
          or on (component) absent(reach_ready{component="gateway"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.component }} replica is ready.
      - alert: ReachReplicaNotReady
        expr: reach_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} at {{ $labels.instance }} is not ready.
      - alert: ReachStoreUnavailable
        expr: reach_problem{problem=~"etcd|database"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost its store ({{ $labels.problem }})."
      - alert: ReachReplicaDegraded
        expr: reach_problem{problem=~"registry|rules|anchoring|pruning"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reports the problem '{{ $labels.problem }}'."
      - alert: ReachInternalErrors
        expr: sum by (namespace, method) (increase(reach_rpcs_total{reason="INTERNAL"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} fails inside the mesh."
      - alert: ReachOverloaded
        expr: sum by (namespace) (rate(reach_refusals_total{reason="OVERLOADED"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Calls are refused because the mesh is full.
      - alert: ReachAuditLagging
        expr: max by (namespace) (reach_audit_lag_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Audit records have waited {{ $value | humanizeDuration }}.
      - alert: ReachAuditChainBroken
        expr: max by (namespace) (reach_audit_chain_broken) == 1
        labels: {severity: critical}
        annotations:
          summary: The audit trail was changed or has lost records.

  - name: agent-reach-tasks
    rules:
      - alert: ReachSkillFailing
        expr: skill:reach_task_failures:ratio5m > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the tasks of {{ $labels.skill }} fail."
      - alert: ReachOutcomeUnknown
        expr: sum by (namespace) (increase(reach_unknown_outcomes_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A write may or may not have taken effect.
      - alert: ReachQueueNotDraining
        expr: sum by (namespace, skill) (reach_queued_tasks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Tasks of {{ $labels.skill }} keep waiting for an agent.
      - alert: ReachFailoversFrequent
        expr: >-
          sum by (namespace) (rate(reach_failovers_total[5m]))
          > 0.05 * sum by (namespace) (skill:reach_tasks:rate5m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: There is more than one failover in twenty tasks.
      - alert: ReachLeasesExpiring
        expr: sum by (namespace) (increase(reach_lease_expiries_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Agents keep going silent without deregistering.
      - alert: ReachSlaMissed
        expr: agent:reach_sla_misses:ratio5m > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} misses its sla_ms in {{ $value | humanizePercentage }} of attempts."
      - alert: ReachApprovalWaiting
        expr: max by (namespace) (reach_approval_wait_seconds) > 1800
        labels: {severity: info}
        annotations:
          summary: An approval has waited {{ $value | humanizeDuration }}.
