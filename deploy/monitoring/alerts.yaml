# Prometheus alert rules. Each links to its entry in the runbook; alerts.test.yaml tests them.
groups:
  - name: decant
    rules:
      - alert: DecantNoLeader
        expr: absent(decant_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No decider leads, so no VM is evacuated and host drains hang."
          runbook_url: docs/operate.md#decantnoleader
      - alert: DecantStoreFailing
        expr: sum(increase(decant_store_writes_total{result="error"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The decider cannot write Evacuations, so it commands nothing new."
          runbook_url: docs/operate.md#decantstorefailing
      - alert: DecantInfraActuatorAway
        expr: >-
          sum(decant_agents{kind="infra", state=~"away|partial"}) > 0
          or absent(decant_agents{kind="infra", state="synced"} > 0) and on () decant_leader == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "An infra actuator is away or has an incomplete view, so its hosts cannot be emptied."
          runbook_url: docs/operate.md#decantinfraactuatoraway
      - alert: DecantGuestActuatorAway
        expr: sum(decant_agents{kind="guest", state=~"away|partial"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The actuators of {{ $value }} guests are away or have an incomplete view, so their nodes cannot be drained."
          runbook_url: docs/operate.md#decantguestactuatoraway
      - alert: DecantEvacuationNeedsOperator
        expr: sum by (infra, reason) (decant_evacuations_alerting) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} evacuations in {{ $labels.infra }} need a person: {{ $labels.reason }}."
          runbook_url: docs/operate.md#decantevacuationneedsoperator
      - alert: DecantEvacuationWaitsWithoutLimit
        expr: >-
          sum by (infra, reason) (decant_evacuations_open_ended) > 0
          unless sum by (infra, reason) (decant_evacuations_alerting) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} evacuations in {{ $labels.infra }} wait with no deadline: {{ $labels.reason }}."
          runbook_url: docs/operate.md#decantevacuationwaitswithoutlimit
      - alert: DecantMaintenanceBlocked
        expr: max by (infra) (decant_maintenances_blocked) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A maintenance in {{ $labels.infra }} cannot go on without a person."
          runbook_url: docs/operate.md#decantmaintenanceblocked
      - alert: DecantCallsFailing
        expr: max by (target) (decant_commands_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Decant's calls for {{ $value }} objects of kind {{ $labels.target }} keep failing."
          runbook_url: docs/operate.md#decantcallsfailing
      - alert: DecantBreakerOpen
        expr: max by (infra) (decant_infra_breaker_open) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Migrations keep failing in {{ $labels.infra }}, so fallbacks are stopped there."
          runbook_url: docs/operate.md#decantbreakeropen
      - alert: DecantInfraPaused
        expr: max by (infra) (decant_infra_paused) > 0
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.infra }} has been paused for four hours."
          runbook_url: docs/operate.md#decantinfrapaused
      - alert: DecantPodsDisrupted
        expr: sum by (infra) (increase(decant_pods_disrupted_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Pods in {{ $labels.infra }} were deleted past their PodDisruptionBudget, or stopped with their VM."
          runbook_url: docs/operate.md#decantpodsdisrupted
      - alert: DecantHostLeftCordoned
        expr: time() - min by (infra) (decant_host_empty_since_timestamp_seconds > 0) > 4 * 3600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A host in {{ $labels.infra }} has been cordoned and empty for four hours."
          runbook_url: docs/operate.md#decanthostleftcordoned
      - alert: DecantPolicyInvalid
        expr: max(decant_policies_invalid) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An EvacuationPolicy is invalid."
          runbook_url: docs/operate.md#decantpolicyinvalid
      - alert: DecantStrayCordons
        expr: max(decant_stray_cordons) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes have a cordon of Decant's that no record explains."
          runbook_url: docs/operate.md#decantstraycordons
      - alert: DecantCertificateExpiring
        expr: decant_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} has less than a week left."
          runbook_url: docs/operate.md#decantcertificateexpiring
