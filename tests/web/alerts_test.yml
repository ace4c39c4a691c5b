# For `promtool test rules`. Each case reads which alerts are firing from the series ALERTS.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a winner is named once for all replicas, until an hour after its conclusion
    interval: 1m
    input_series:
      - { series: 'banditd_experiment_winner{experiment="open", arm="b", instance="1"}', values: 1x90 }
      - { series: 'banditd_experiment_winner{experiment="open", arm="b", instance="2"}', values: 1x90 }
      - { series: 'banditd_experiment_winner{experiment="done", arm="a"}', values: 1x90 }
      - { series: 'banditd_experiment_concluded_timestamp_seconds{experiment="done"}', values: 60x90 }
    alert_rule_test:
      - eval_time: 60m
        alertname: BanditdWinner
        exp_alerts:
          - &open
            exp_labels: { experiment: open, arm: b, severity: info }
            exp_annotations:
              summary: b has won open.
              description: "`banditd audit open` says by how much."
          - exp_labels: { experiment: done, arm: a, severity: info }
            exp_annotations:
              summary: a has won done.
              description: "`banditd audit done` says by how much."
      - { eval_time: 62m, alertname: BanditdWinner, exp_alerts: [*open] }

  - name: a harmed guardrail matters while the experiment runs
    interval: 1m
    input_series:
      - { series: 'banditd_experiment_warning{experiment="harmed", kind="guardrail"}', values: 1x5 }
      - { series: 'banditd_experiment_state{experiment="harmed", state="running"}', values: 1x5 }
      - { series: 'banditd_experiment_warning{experiment="paused", kind="guardrail"}', values: 1x5 }
      - { series: 'banditd_experiment_state{experiment="paused", state="paused"}', values: 1x5 }
      - { series: 'banditd_experiment_warning{experiment="drifts", kind="drift"}', values: 1x5 }
      - { series: 'banditd_experiment_state{experiment="drifts", state="running"}', values: 1x5 }
    promql_expr_test:
      - expr: &firing count by (alertname, experiment, instance) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="BanditdGuardrailHarmed", experiment="harmed"}', value: 1 }

  - name: a winner that is held back is told apart from one that only waits
    interval: 1m
    input_series:
      - { series: 'banditd_experiment_warning{experiment="broken", kind="reversal", holds_winner_back="true"}', values: 1x15 }
      - { series: 'banditd_experiment_state{experiment="broken", state="running"}', values: 1x15 }
      - { series: 'banditd_experiment_warning{experiment="paused", kind="reversal", holds_winner_back="true"}', values: 1x15 }
      - { series: 'banditd_experiment_state{experiment="paused", state="paused"}', values: 1x15 }
      - { series: 'banditd_experiment_warning{experiment="waits", kind="guardrail_wait", holds_winner_back="true"}', values: 1x15 }
      - { series: 'banditd_experiment_warning{experiment="waits", kind="catching_up", holds_winner_back="true"}', values: 1x15 }
      - { series: 'banditd_experiment_warning{experiment="waits", kind="late_rewards", holds_winner_back="false"}', values: 1x15 }
      - { series: 'banditd_experiment_state{experiment="waits", state="running"}', values: 1x15 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="BanditdWinnerHeldBack", experiment="broken"}', value: 1 }
          - { labels: '{alertname="BanditdWinnerWaits", experiment="waits"}', value: 2 }

  - name: rewards have stopped only where some were to be expected
    interval: 1m
    input_series:
      - { series: 'banditd_experiment_pulls_total{experiment="stopped"}', values: 0+20x700 }
      - { series: 'banditd_experiment_rewards_total{experiment="stopped"}', values: 0+1x100 100x499 101+1x99 }
      - { series: 'banditd_experiment_state{experiment="stopped", state="running"}', values: 1x700 }
      - { series: 'banditd_experiment_pulls_total{experiment="rare"}', values: 0+100x200 }
      - { series: 'banditd_experiment_rewards_total{experiment="rare"}', values: 0x50 3x149 }
      - { series: 'banditd_experiment_state{experiment="rare", state="running"}', values: 1x200 }
      - { series: 'banditd_experiment_pulls_total{experiment="idle"}', values: 9000x200 }
      - { series: 'banditd_experiment_rewards_total{experiment="idle"}', values: 900x200 }
      - { series: 'banditd_experiment_state{experiment="idle", state="running"}', values: 1x200 }
      - { series: 'banditd_experiment_pulls_total{experiment="new"}', values: 0x200 }
      - { series: 'banditd_experiment_rewards_total{experiment="new"}', values: 0x200 }
      - { series: 'banditd_experiment_state{experiment="new", state="running"}', values: 1x200 }
      - { series: 'banditd_experiment_warning{experiment="never", kind="no_rewards"}', values: 1x200 }
      - { series: 'banditd_experiment_state{experiment="never", state="running"}', values: 1x200 }
    promql_expr_test:
      - expr: *firing
        eval_time: 165m
        exp_samples:
          - &never { labels: '{alertname="BanditdRewardsStopped", experiment="never"}', value: 1 }
      - expr: *firing
        eval_time: 175m
        exp_samples:
          - *never
          - &stopped { labels: '{alertname="BanditdRewardsStopped", experiment="stopped"}', value: 1 }
      - { expr: *firing, eval_time: 595m, exp_samples: [*stopped] }
      - { expr: *firing, eval_time: 605m, exp_samples: [] }

  - name: overload is shed, refused or late calls, beyond a trickle
    interval: 1m
    input_series:
      - { series: 'banditd_calls_total{instance="sheds", code="OK"}', values: 0+1000x20 }
      - { series: 'banditd_calls_shed_total{instance="sheds"}', values: 0+50x20 }
      - { series: 'banditd_calls_total{instance="refuses", code="OK"}', values: 0+1000x20 }
      - { series: 'banditd_calls_shed_total{instance="refuses"}', values: 0x20 }
      - { series: 'banditd_calls_total{instance="refuses", code="RESOURCE_EXHAUSTED"}', values: 0+8x20 }
      - { series: 'banditd_calls_total{instance="refuses", code="DEADLINE_EXCEEDED"}', values: 0+8x20 }
      - { series: 'banditd_calls_total{instance="left", code="CANCELLED", method="SelectArm"}', values: 0+90x20 }
      - { series: 'banditd_batch_items_sum{instance="full"}', values: 0+1000x20 }
      - { series: 'banditd_batch_item_errors_total{instance="full", code="RESOURCE_EXHAUSTED"}', values: 0+20x20 }
      - { series: 'banditd_calls_total{instance="well", code="CANCELLED", method="Stream"}', values: 0+90x20 }
      - { series: 'banditd_calls_total{instance="well", code="OK"}', values: 0+1000x20 }
      - { series: 'banditd_calls_shed_total{instance="well"}', values: 0+2x20 }
      - { series: 'banditd_calls_total{instance="well", code="NOT_FOUND"}', values: 0+500x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 4m, exp_samples: [] }
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="BanditdOverloaded", instance="sheds"}', value: 1 }
          - { labels: '{alertname="BanditdOverloaded", instance="refuses"}', value: 1 }
          - { labels: '{alertname="BanditdOverloaded", instance="left"}', value: 1 }
          - { labels: '{alertname="BanditdOverloaded", instance="full"}', value: 1 }

  - name: Redis or a replica is down for longer than a failover
    interval: 30s
    input_series:
      - { series: 'banditd_redis_up{instance="down"}', values: 1 1 0x10 }
      - { series: 'banditd_redis_up{instance="failover"}', values: 1x5 0 1x5 }
      - { series: 'up{job="banditd", instance="gone"}', values: 0x10 }
      - { series: 'up{job="another", instance="gone too"}', values: 0x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="BanditdRedisDown", instance="down"}', value: 1 }
          - { labels: '{alertname="BanditdReplicaDown", instance="gone"}', value: 1 }
