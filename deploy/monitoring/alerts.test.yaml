# For `promtool test rules`. Each case checks the whole set of firing alerts at a time.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy system with a change of leader and passing trouble is quiet
    interval: 1m
    input_series:
      - {series: 'decant_leader{instance="a"}', values: 1x10 0x49}
      - {series: 'decant_leader{instance="b"}', values: 0x11 1x48}
      - {series: 'decant_agents{kind="infra", state="synced"}', values: 1x10 0 0 1x47}
      - {series: 'decant_agents{kind="infra", state="standby"}', values: 1x60}
      - {series: 'decant_agents{kind="guest", state="away"}', values: 0x10 5x9 0x39}
      - {series: 'decant_evacuations_open_ended{infra="a", reason="Budget"}', values: 2x25 0x34}
      - {series: 'decant_store_writes_total{result="error"}', values: 0x10 3x49}
      - {series: 'decant_store_writes_total{result="conflict"}', values: 0+1x60}
      - {series: 'decant_infra_paused{infra="a"}', values: 1x60}
      - {series: 'decant_infra_breaker_open{infra="a"}', values: 0x60}
      - {series: 'decant_pods_disrupted_total{infra="a", how="forced"}', values: 0x60}
      - {series: 'decant_host_empty_since_timestamp_seconds{infra="a"}', values: 0x10 600x49}
      - {series: 'decant_maintenances_blocked{infra="a"}', values: 0x10 1x3 0x45}
      - {series: 'decant_commands_failing{target="node"}', values: 0x10 1x9 0x39}
      - {series: decant_policies_invalid, values: 0x60}
      - {series: decant_stray_cordons, values: 0x60}
      - {series: 'decant_certificate_expiry_timestamp_seconds{instance="a"}', values: 2592000x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 60m, exp_samples: []}

  - name: no leader is one alert, whether the deciders follow or are gone
    interval: 1m
    input_series:
      - {series: decant_leader, values: 0x10 stale}
    alert_rule_test:
      - &no-leader
        alertname: DecantNoLeader
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No decider leads, so no VM is evacuated and host drains hang.
              runbook_url: docs/operate.md#decantnoleader
      - {<<: *no-leader, eval_time: 30m}
      - {alertname: DecantInfraActuatorAway, eval_time: 9m}

  - name: a leader that no infra actuator has ever reached says so
    interval: 1m
    input_series:
      - {series: decant_leader, values: 1x10}
    promql_expr_test:
      - expr: &firing count by (alertname, infra, reason) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="DecantInfraActuatorAway"}', value: 1}

  - name: each lasting fault fires, and a wait that needs a person is not reported twice
    interval: 1m
    input_series:
      - {series: decant_leader, values: 1x250}
      - {series: 'decant_agents{kind="infra", state="synced"}', values: 1x250}
      - {series: 'decant_agents{kind="infra", state="away"}', values: 1x250}
      - {series: 'decant_agents{kind="guest", state="partial"}', values: 1x250}
      - {series: 'decant_evacuations_open_ended{infra="a", reason="Observing"}', values: 1x250}
      - {series: 'decant_evacuations_open_ended{infra="a", reason="Quorum"}', values: 1x250}
      - {series: 'decant_evacuations_alerting{infra="a", reason="Quorum"}', values: 1x250}
      - {series: 'decant_store_writes_total{result="error"}', values: 0+1x250}
      - {series: 'decant_infra_paused{infra="a"}', values: 1x250}
      - {series: 'decant_infra_breaker_open{infra="b"}', values: 1x250}
      - {series: 'decant_maintenances_blocked{infra="a"}', values: 1x250}
      - {series: 'decant_commands_failing{target="node"}', values: 1x250}
      - {series: decant_policies_invalid, values: 1x250}
      - {series: decant_stray_cordons, values: 1x250}
      - {series: 'decant_certificate_expiry_timestamp_seconds{instance="a"}', values: 86400x250}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="DecantBreakerOpen", infra="b"}', value: 1}
          - {labels: '{alertname="DecantEvacuationNeedsOperator", infra="a", reason="Quorum"}', value: 1}
      - expr: *firing
        eval_time: 245m
        exp_samples:
          - {labels: '{alertname="DecantBreakerOpen", infra="b"}', value: 1}
          - {labels: '{alertname="DecantCallsFailing"}', value: 1}
          - {labels: '{alertname="DecantCertificateExpiring"}', value: 1}
          - {labels: '{alertname="DecantEvacuationNeedsOperator", infra="a", reason="Quorum"}', value: 1}
          - {labels: '{alertname="DecantEvacuationWaitsWithoutLimit", infra="a", reason="Observing"}', value: 1}
          - {labels: '{alertname="DecantGuestActuatorAway"}', value: 1}
          - {labels: '{alertname="DecantInfraActuatorAway"}', value: 1}
          - {labels: '{alertname="DecantInfraPaused", infra="a"}', value: 1}
          - {labels: '{alertname="DecantMaintenanceBlocked", infra="a"}', value: 1}
          - {labels: '{alertname="DecantPolicyInvalid"}', value: 1}
          - {labels: '{alertname="DecantStoreFailing"}', value: 1}
          - {labels: '{alertname="DecantStrayCordons"}', value: 1}

  - name: the first forced pod fires, and so does one idle host, but not a roll of many
    interval: 1m
    input_series:
      - {series: decant_leader, values: 1x300}
      - {series: 'decant_agents{kind="infra", state="synced"}', values: 1x300}
      - {series: 'decant_pods_disrupted_total{infra="a", how="forced"}', values: 0x280 1x19}
      - {series: 'decant_host_empty_since_timestamp_seconds{infra="a"}', values: 60x300}
      - {series: 'decant_host_empty_since_timestamp_seconds{infra="rolling"}', values: 0+55x300}
      - {series: 'decant_host_empty_since_timestamp_seconds{infra="busy"}', values: 0x300}
    promql_expr_test:
      - expr: *firing
        eval_time: 283m
        exp_samples:
          - {labels: '{alertname="DecantHostLeftCordoned", infra="a"}', value: 1}
          - {labels: '{alertname="DecantPodsDisrupted", infra="a"}', value: 1}
