# Every replica reports the same figures for an experiment, so these take their maximum.
groups:
  - name: banditd
    rules:
      # An experiment may conclude by itself between two scrapes, so this lasts an hour beyond that.
      - alert: BanditdWinner
        expr: |
          max by (job, experiment, arm) (banditd_experiment_winner)
          unless on (job, experiment)
          (time() - banditd_experiment_concluded_timestamp_seconds > 3600)
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.arm }} has won {{ $labels.experiment }}."
          description: "`banditd audit {{ $labels.experiment }}` says by how much."

      # The service retires such an arm within seconds, and the warning then lasts a day. It lasts
      # longer for an arm that stays active: one that sells as much more, or was brought back.
      - alert: BanditdGuardrailHarmed
        expr: |
          max by (job, experiment) (banditd_experiment_warning{kind="guardrail"})
          and on (job, experiment) banditd_experiment_state{state="running"}
        labels:
          severity: warning
        annotations:
          summary: "An arm of {{ $labels.experiment }} has harmed a guardrail."
          description: "`banditd audit {{ $labels.experiment }}` names it, and says if it was retired."

      # Also after a conclusion on such an arm.
      - alert: BanditdHarmfulArm
        expr: |
          max by (job, experiment) (banditd_experiment_warning{kind="harmful_arm"})
          unless on (job, experiment) banditd_experiment_state{state="paused"}
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.experiment }} gives out an arm that is clearly worse than the control."
          description: "`banditd audit {{ $labels.experiment }}` names it, and says what to do."

      - alert: BanditdWinnerWaits
        expr: |
          max by (job, experiment, kind) (
            banditd_experiment_warning{kind=~"catching_up|guardrail_wait"}
          )
          and on (job, experiment) banditd_experiment_state{state="running"}
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "An arm of {{ $labels.experiment }} would win, but waits for {{ $labels.kind }}."
          description: "`banditd audit {{ $labels.experiment }}` says until when."

      # For every fault in the data, such as broken tracking, that has no alert of its own.
      - alert: BanditdWinnerHeldBack
        expr: |
          max by (job, experiment, kind) (
            banditd_experiment_warning{
              holds_winner_back="true", kind!~"catching_up|guardrail_wait|guardrail|no_rewards"
            }
          )
          and on (job, experiment) banditd_experiment_state{state="running"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No arm of {{ $labels.experiment }} can win, because of {{ $labels.kind }}."
          description: "`banditd audit {{ $labels.experiment }}` says what to check."

      # An hour with no reward, where its pulls should have earned over 20 at the experiment's usual
      # rate; or none ever. If your rewards come later than that, or in bursts, lengthen both 1h.
      # The outage itself lowers that rate, so once firing it goes on until a reward arrives.
      - alert: BanditdRewardsStopped
        expr: |
          (
            (
              max by (job, experiment) (
                increase(banditd_experiment_pulls_total[1h])
                * banditd_experiment_rewards_total / banditd_experiment_pulls_total
              ) > 20
              or max by (job, experiment) (
                ALERTS{alertname="BanditdRewardsStopped", alertstate="firing"}
              )
            )
            and max by (job, experiment) (increase(banditd_experiment_rewards_total[1h])) == 0
            or max by (job, experiment) (banditd_experiment_warning{kind="no_rewards"})
          )
          and on (job, experiment) banditd_experiment_state{state="running"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.experiment }} gives out arms, but no rewards arrive."
          description: "Check that the application still reports them, within the window."

      # An HTTP caller that gives up counts as CANCELLED. A batch whose items are refused counts as OK.
      - alert: BanditdOverloaded
        expr: |
          sum by (job, instance) (
            rate(banditd_calls_shed_total[5m])
            or rate(banditd_calls_total{code=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m])
            or rate(banditd_calls_total{code="CANCELLED", method!~"Stream|ExportLog"}[5m])
          ) > 0.01 * sum by (job, instance) (rate(banditd_calls_total[5m]))
          or sum by (job, instance) (
            rate(banditd_batch_item_errors_total{code="RESOURCE_EXHAUSTED"}[5m])
          ) > 0.01 * sum by (job, instance) (rate(banditd_batch_items_sum[5m]))
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} sheds, refuses or is late with over 1% of its calls."
          description: "Add replicas or use batches, and check whether Redis is slow or full."

      - alert: BanditdRedisDown
        expr: banditd_redis_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Redis does not take writes from {{ $labels.instance }}."
          description: "Applications get their fallbacks. The replica's log has the cause."

      # A replica cannot start without Redis, and then has no series of its own to say so.
      - alert: BanditdReplicaDown
        expr: up{job="banditd"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: "It is down, it cannot reach Redis to start, or the viewer token is wrong."
