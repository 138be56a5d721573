# promtool test rules rules_test.yml
rule_files:
  - rules.yml
tests:
  - name: a service is down when its last replica is, in one mesh or from the start
    interval: 1m
    input_series:
      - {series: 'reach_ready{namespace="a", component="registry"}', values: 1x30}
      - {series: 'reach_ready{namespace="a", component="executor"}', values: 1x30}
      - {series: 'reach_ready{namespace="a", component="audit"}', values: 1x30}
      - {series: 'reach_ready{namespace="a", component="router", instance="r1"}', values: 1x4 stale}
      - {series: 'reach_ready{namespace="a", component="router", instance="r2"}', values: 1x9 0x20}
      - {series: 'reach_ready{namespace="b", component="router"}', values: 1x30}
    alert_rule_test:
      - alertname: ReachServiceDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, component: gateway}
            exp_annotations: {summary: "No gateway replica is ready."}
      - alertname: ReachServiceDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, component: gateway}
            exp_annotations: {summary: "No gateway replica is ready."}
          - exp_labels: {severity: critical, component: router, namespace: a}
            exp_annotations: {summary: "No router replica is ready."}
      - {alertname: ReachReplicaNotReady, eval_time: 13m}
      - alertname: ReachReplicaNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, component: router, namespace: a, instance: r2}
            exp_annotations: {summary: "The router at r2 is not ready."}

  - name: a lost store is critical, and a stale view is a warning
    interval: 1m
    input_series:
      - {series: 'reach_problem{instance="g", problem="etcd"}', values: 0 1 0 0 1x9}
      - {series: 'reach_problem{instance="x", problem="rules"}', values: 0x3 1x9}
    alert_rule_test:
      - {alertname: ReachStoreUnavailable, eval_time: 2m}
      - alertname: ReachStoreUnavailable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: g, problem: etcd}
            exp_annotations: {summary: "g has lost its store (etcd)."}
      - {alertname: ReachReplicaDegraded, eval_time: 5m}
      - alertname: ReachReplicaDegraded
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: x, problem: rules}
            exp_annotations: {summary: "x reports the problem 'rules'."}

  - name: the mesh's own failures alert, and those of callers do not
    interval: 1m
    input_series:
      - {series: 'reach_rpcs_total{method="Submit", reason="INTERNAL"}', values: 0x9 1x20}
      - {series: 'reach_rpcs_total{method="Submit", reason="NOT_FOUND"}', values: 0+9x30}
      - {series: 'reach_refusals_total{reason="OVERLOADED"}', values: 0x9 1+9x20}
      - {series: 'reach_refusals_total{reason="ROUTE_DENIED"}', values: 0+9x30}
    alert_rule_test:
      - {alertname: ReachInternalErrors, eval_time: 9m}
      - alertname: ReachInternalErrors
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, method: Submit}
            exp_annotations: {summary: "Submit fails inside the mesh."}
      - {alertname: ReachOverloaded, eval_time: 9m}
      - alertname: ReachOverloaded
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Calls are refused because the mesh is full."}

  - name: audit falls behind, and then its chain breaks
    interval: 1m
    input_series:
      - {series: 'reach_audit_lag_seconds', values: 0x4 60+60x9}
      - {series: 'reach_audit_chain_broken', values: 0x9 1x5}
    alert_rule_test:
      - {alertname: ReachAuditLagging, eval_time: 6m}
      - alertname: ReachAuditLagging
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Audit records have waited 5m 0s."}
      - {alertname: ReachAuditChainBroken, eval_time: 9m}
      - alertname: ReachAuditChainBroken
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The audit trail was changed or has lost records."}

  - name: only the skill and the agent that keep failing are named
    interval: 1m
    input_series:
      - {series: 'reach_task_duration_seconds_count{skill="bad", outcome="failed"}', values: 0+15x30}
      - {series: 'reach_task_duration_seconds_count{skill="bad", outcome="succeeded"}', values: 0+45x30}
      - {series: 'reach_task_duration_seconds_count{skill="good", outcome="failed"}', values: 0+1x30}
      - {series: 'reach_task_duration_seconds_count{skill="good", outcome="succeeded"}', values: 0+59x30}
      - {series: 'reach_task_duration_seconds_count{skill="idle", outcome="failed"}', values: 7x30}
      - {series: 'reach_failovers_total{cause="lost"}', values: 0+1x15 30+15x15}
      - {series: 'reach_sla_attempts_total{agent="slow", result="missed"}', values: 0+5x30}
      - {series: 'reach_sla_attempts_total{agent="slow", result="met"}', values: 0+5x30}
      - {series: 'reach_sla_attempts_total{agent="quick", result="missed"}', values: 0+1x30}
      - {series: 'reach_sla_attempts_total{agent="quick", result="met"}', values: 0+99x30}
    alert_rule_test:
      - {alertname: ReachSkillFailing, eval_time: 9m}
      - alertname: ReachSkillFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, skill: bad}
            exp_annotations: {summary: "25% of the tasks of bad fail."}
      - {alertname: ReachFailoversFrequent, eval_time: 15m}
      - alertname: ReachFailoversFrequent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "There is more than one failover in twenty tasks."}
      - alertname: ReachSlaMissed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, agent: slow}
            exp_annotations: {summary: "slow misses its sla_ms in 50% of attempts."}

  - name: one unknown outcome alerts, but one expired lease does not
    interval: 1m
    input_series:
      - {series: 'reach_unknown_outcomes_total', values: 0x4 1x30}
      - {series: 'reach_lease_expiries_total', values: 0x4 1x14 2+2x9}
    alert_rule_test:
      - alertname: ReachOutcomeUnknown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A write may or may not have taken effect."}
      - {alertname: ReachOutcomeUnknown, eval_time: 25m}
      - {alertname: ReachLeasesExpiring, eval_time: 15m}
      - alertname: ReachLeasesExpiring
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Agents keep going silent without deregistering."}

  - name: a queue that never empties and a forgotten approval
    interval: 1m
    input_series:
      - {series: 'reach_queued_tasks{skill="stuck"}', values: 3x40}
      - {series: 'reach_queued_tasks{skill="bursty"}', values: 900x9 0 900x30}
      - {series: 'reach_approval_wait_seconds', values: 0+60x40}
    alert_rule_test:
      - alertname: ReachQueueNotDraining
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, skill: stuck}
            exp_annotations: {summary: "Tasks of stuck keep waiting for an agent."}
      - {alertname: ReachApprovalWaiting, eval_time: 30m}
      - alertname: ReachApprovalWaiting
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "An approval has waited 35m 0s."}
