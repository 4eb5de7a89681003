# Recording rules and alerts for any number of taps, in any configuration: targets are read from
# the taps' own metrics. Load the file once for each Prometheus, and scrape at least once a minute.
# docs/monitoring.md explains the thresholds. After a change, run config/kubernetes/generate.
groups:
  # Days of samples are costly to read and slow to change.
  - name: tokentap-days
    interval: 2m
    rules:
      - record: tap:tokentap_verdicts:increase
        labels: {window: 1d}
        expr: increase(tokentap_slo_class_verdicts_total{verdict!="excluded"}[1d])
      - record: tap:tokentap_target:avg
        labels: {window: 1d}
        expr: avg_over_time(tokentap_slo_target_ratio[1d])
      - record: tap:tokentap_verdicts:increase
        labels: {window: 3d}
        expr: increase(tokentap_slo_class_verdicts_total{verdict!="excluded"}[3d])
      - record: tap:tokentap_target:avg
        labels: {window: 3d}
        expr: avg_over_time(tokentap_slo_target_ratio[3d])

  - name: tokentap-budget
    rules:
      - record: tap:tokentap_verdicts:increase
        labels: {window: 5m}
        expr: increase(tokentap_slo_class_verdicts_total{verdict!="excluded"}[5m])
      - record: tap:tokentap_target:avg
        labels: {window: 5m}
        expr: avg_over_time(tokentap_slo_target_ratio[5m])
      - record: tap:tokentap_verdicts:increase
        labels: {window: 30m}
        expr: increase(tokentap_slo_class_verdicts_total{verdict!="excluded"}[30m])
      - record: tap:tokentap_target:avg
        labels: {window: 30m}
        expr: avg_over_time(tokentap_slo_target_ratio[30m])
      - record: tap:tokentap_verdicts:increase
        labels: {window: 1h}
        expr: increase(tokentap_slo_class_verdicts_total{verdict!="excluded"}[1h])
      - record: tap:tokentap_target:avg
        labels: {window: 1h}
        expr: avg_over_time(tokentap_slo_target_ratio[1h])
      - record: tap:tokentap_verdicts:increase
        labels: {window: 2h}
        expr: increase(tokentap_slo_class_verdicts_total{verdict!="excluded"}[2h])
      - record: tap:tokentap_target:avg
        labels: {window: 2h}
        expr: avg_over_time(tokentap_slo_target_ratio[2h])
      - record: tap:tokentap_verdicts:increase
        labels: {window: 6h}
        expr: increase(tokentap_slo_class_verdicts_total{verdict!="excluded"}[6h])
      - record: tap:tokentap_target:avg
        labels: {window: 6h}
        expr: avg_over_time(tokentap_slo_target_ratio[6h])

      # The rest is summed over the taps, for each upstream and class, in every window.
      - record: slo:tokentap_judged:increase
        expr: sum by (namespace, job, upstream, slo, window) (tap:tokentap_verdicts:increase)
      - record: slo:tokentap_misses:increase
        expr: |
          sum by (namespace, job, upstream, slo, window) (
            tap:tokentap_verdicts:increase{verdict!="good"}
          )
      - record: slo:tokentap_misses:ratio
        expr: slo:tokentap_misses:increase / (slo:tokentap_judged:increase > 0)
      # The share that may miss. Each tap's requests are held to that tap's target, so the figure
      # stays true while a new target rolls out, and after a tap has gone.
      - record: slo:tokentap_budget:ratio
        expr: |
          sum by (namespace, job, upstream, slo, window) (
            tap:tokentap_verdicts:increase
            * on (namespace, job, instance, slo, window) group_left ()
            (1 - min by (namespace, job, instance, slo, window) (tap:tokentap_target:avg))
          )
          / (slo:tokentap_judged:increase > 0)
      - record: slo:tokentap_budget:burn_rate
        expr: slo:tokentap_misses:ratio / slo:tokentap_budget:ratio

      # A page takes its cause from here, in its text. As a label, a change of cause would start the
      # alert anew. Replicas vote with their misses, and `unknown` has a tenth of a vote. An incident
      # that has just ended still explains a page that comes late.
      - record: tap:tokentap_incident:votes
        expr: |
          (tokentap_incident_info{cause!="unknown"} or 0.1 * tokentap_incident_info)
          * on (namespace, job, instance, upstream) group_left () (
            1 + sum by (namespace, job, instance, upstream) (
              tap:tokentap_verdicts:increase{window="5m", verdict!="good"}
            )
            or group by (namespace, job, instance, upstream) (tokentap_incident_info)
          )
          or 1e-6 * count_over_time(tokentap_incident_info[5m])
      # One series for each replica, and one without `instance` for all of an upstream's.
      - record: scope:tokentap_incident:top
        expr: |
          topk by (namespace, job, instance, upstream) (1, tap:tokentap_incident:votes)
          or topk by (namespace, job, upstream) (1,
            sum by (namespace, job, upstream, cause, culprit_label, culprit_value) (
              tap:tokentap_incident:votes
            )
          )

      # `count(...) == 2` asks for both windows: the long one shows that it matters, the short one
      # that it still goes on.
      #
      # At a target of 0.9, a burn of 14.4 would be a miss rate of 144%. So every limit is clamped
      # to halfway between the allowed miss rate and 100%. An outage would take over half an hour
      # to lift an hour's rate that high, so 30 minutes above the clamp page too.
      #
      # Ten misses are the least that counts: one failed call is three once its client has retried.
      - alert: TokentapBudgetBurningFast
        expr: |
          max without (window) (slo:tokentap_misses:ratio{window="30m"})
          and (
            count without (window) (
              slo:tokentap_budget:burn_rate{window=~"1h|5m"}
              > clamp_max(0.5 + 0.5 / slo:tokentap_budget:ratio, 14.4)
            ) == 2
            and ignoring (window) slo:tokentap_misses:increase{window="1h"} >= 10
          or
            count without (window) (
              slo:tokentap_budget:burn_rate{window=~"6h|30m"}
              > clamp_max(0.5 + 0.5 / slo:tokentap_budget:ratio, 6)
            ) == 2
            and ignoring (window) slo:tokentap_misses:increase{window="6h"} >= 10
          or
            count without (window) (
              slo:tokentap_budget:burn_rate{window=~"30m|5m"}
              > 0.5 + 0.5 / slo:tokentap_budget:ratio
            ) == 2
            and ignoring (window) slo:tokentap_misses:increase{window="30m"} >= 10
          )
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Requests miss their objectives far more often than the target allows.
          description: >-
            {{ $value | humanizePercentage }} of the requests of class {{ $labels.slo }} to
            {{ $labels.upstream }} missed in the last 30 minutes.
            {{- range printf "scope:tokentap_incident:top{namespace=%q,job=%q,instance=%q,upstream=%q}"
            $labels.namespace $labels.job $labels.instance $labels.upstream | query }}
            Cause: {{ .Labels.cause }}{{ if .Labels.culprit_label }}, from
            {{ .Labels.culprit_label }}={{ printf "%q" .Labels.culprit_value }}{{ end }}.{{ end }}
          runbook_url: docs/runbook.md#tokentapbudgetburningfast

      - alert: TokentapBudgetBurningSlowly
        expr: |
          max without (window) (slo:tokentap_misses:ratio{window="6h"})
          and (
            count without (window) (slo:tokentap_budget:burn_rate{window=~"1d|2h"} > 3) == 2
            and ignoring (window) slo:tokentap_misses:increase{window="1d"} >= 10
          or
            count without (window) (slo:tokentap_budget:burn_rate{window=~"3d|6h"} > 1) == 2
            and ignoring (window) slo:tokentap_misses:increase{window="3d"} >= 10
          )
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: At this rate the error budget will not last the month.
          description: >-
            {{ $value | humanizePercentage }} of the requests of class {{ $labels.slo }} to
            {{ $labels.upstream }} missed in the last 6 hours.
          runbook_url: docs/runbook.md#tokentapbudgetburningslowly

      # One replica of many can miss everything within the fleet's budget. This is a replica's miss
      # rate, where it is over three times that of the others in the same class.
      - record: tap:tokentap_judged:increase
        expr: |
          sum by (namespace, job, instance, upstream, slo, window) (
            tap:tokentap_verdicts:increase{window=~"5m|30m"}
          )
      - record: tap:tokentap_misses:increase
        expr: |
          sum by (namespace, job, instance, upstream, slo, window) (
            tap:tokentap_verdicts:increase{window=~"5m|30m", verdict!="good"}
          )
      - record: tap:tokentap_outlier_misses:ratio
        expr: |
          tap:tokentap_misses:increase / tap:tokentap_judged:increase
          > 3 * (slo:tokentap_misses:increase - ignoring (instance) group_right () tap:tokentap_misses:increase)
          / (slo:tokentap_judged:increase - ignoring (instance) group_right () tap:tokentap_judged:increase >= 10)
          and ignoring (window) tap:tokentap_misses:increase{window="30m"} >= 10

      # `for` is longer than the window, so that a replica's restart wakes nobody.
      - alert: TokentapReplicaFailing
        expr: |
          max by (namespace, job, instance, upstream) (
            tap:tokentap_outlier_misses:ratio{window="5m"}
            > on (namespace, job, instance, slo) group_left () 1 - tokentap_slo_target_ratio / 2
          )
        for: 6m
        labels: {severity: page}
        annotations:
          summary: One replica misses most of its requests, while the others do not.
          description: >-
            {{ $value | humanizePercentage }} of a class's requests to {{ $labels.upstream }} behind
            {{ $labels.instance }} missed in the last 5 minutes.
            {{- range printf "scope:tokentap_incident:top{namespace=%q,job=%q,instance=%q,upstream=%q}"
            $labels.namespace $labels.job $labels.instance $labels.upstream | query }}
            Cause: {{ .Labels.cause }}{{ if .Labels.culprit_label }}, from
            {{ .Labels.culprit_label }}={{ printf "%q" .Labels.culprit_value }}{{ end }}.{{ end }}
          runbook_url: docs/runbook.md#tokentapreplicafailing

      - alert: TokentapReplicaWorse
        expr: |
          max by (namespace, job, instance, upstream) (
            tap:tokentap_outlier_misses:ratio{window="30m"}
            > on (namespace, job, instance, slo) group_left () 3 * (1 - tokentap_slo_target_ratio)
            and ignoring (window) tap:tokentap_outlier_misses:ratio{window="5m"}
          )
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: One replica misses far more often than the others.
          description: >-
            {{ $value | humanizePercentage }} of a class's requests to {{ $labels.upstream }} behind
            {{ $labels.instance }} missed in the last 30 minutes.
            {{- range printf "scope:tokentap_incident:top{namespace=%q,job=%q,instance=%q,upstream=%q}"
            $labels.namespace $labels.job $labels.instance $labels.upstream | query }}
            Cause: {{ .Labels.cause }}{{ if .Labels.culprit_label }}, from
            {{ .Labels.culprit_label }}={{ printf "%q" .Labels.culprit_value }}{{ end }}.{{ end }}
          runbook_url: docs/runbook.md#tokentapreplicaworse

  - name: tokentap-upstream
    rules:
      # One silent request may be thinking; three, while no other gets a token, are a hang. The
      # silence asked for is short, because clients that time out keep it short.
      # Streams of audio and the like may have no tokens, so one that completes is progress too.
      # Answers that do not stream show nothing until they end, so they get ten minutes.
      # Under light load three are never open at once, and a hang shows as clients that keep leaving.
      - alert: TokentapUpstreamHung
        expr: |
          (
            sum by (namespace, job, instance, upstream) (
              tokentap_requests_in_flight{phase!="unstreamed"}
            ) >= 3
            and on (job, instance, upstream)
              tokentap_longest_silence_seconds{phase!="unstreamed"} > 10
            unless on (job, instance, upstream) rate(tokentap_output_tokens_total[2m]) > 0
            unless on (job, instance, upstream) rate(tokentap_requests_total{
              outcome="completed", operation=~"transcription|speech|image|other"
            }[2m]) > 0
          ) or (
            sum by (namespace, job, instance, upstream) (
              min_over_time(tokentap_requests_in_flight{phase="unstreamed"}[10m])
              and tokentap_requests_in_flight offset 10m
              and tokentap_requests_in_flight
            ) >= 3
            unless on (job, instance, upstream) rate(tokentap_output_tokens_total[10m]) > 0
            unless on (job, instance, upstream)
              rate(tokentap_requests_total{outcome="completed"}[10m]) > 0
          ) or (
            sum by (namespace, job, instance, upstream) (
              increase(tokentap_requests_total{outcome=~"abandoned|cancelled|timeout"}[3m])
            ) >= 2
            and sum by (namespace, job, instance, upstream) (
              increase(tokentap_requests_total{outcome=~"abandoned|cancelled|timeout"}[3m] offset 3m)
            ) >= 2
            unless on (job, instance, upstream) rate(tokentap_output_tokens_total[6m]) > 0
            unless on (job, instance, upstream)
              rate(tokentap_requests_total{outcome="completed"}[6m]) > 0
          )
        for: 2m
        labels: {severity: page}
        annotations:
          summary: An upstream takes requests and produces nothing.
          description: >-
            {{ $value | printf "%.0f" }} requests have waited in vain for {{ $labels.upstream }}
            behind {{ $labels.instance }}, which has sent no token for minutes.
            {{- range printf "scope:tokentap_incident:top{namespace=%q,job=%q,instance=%q,upstream=%q}"
            $labels.namespace $labels.job $labels.instance $labels.upstream | query }}
            Cause: {{ .Labels.cause }}{{ if .Labels.culprit_label }}, from
            {{ .Labels.culprit_label }}={{ printf "%q" .Labels.culprit_value }}{{ end }}.{{ end }}
          runbook_url: docs/runbook.md#tokentapupstreamhung

      # Client errors and clients that leave burn no budget, so this counts outcomes. One replica or
      # one model can fail alone, so each is a scope beside the whole upstream. Clients' mistakes
      # gather in the models `unknown` and `other`. But a model that has never succeeded is `other`
      # too, so what is no client's error counts there.
      - record: tap:tokentap_requests:increase3m
        expr: |
          sum by (namespace, job, instance, upstream, model, outcome) (
            increase(tokentap_requests_total[3m])
          )
      - record: scope:tokentap_requests:increase3m
        expr: |
          sum without (instance, model) (tap:tokentap_requests:increase3m)
          or sum without (model) (tap:tokentap_requests:increase3m)
          or (
            sum without (instance) (tap:tokentap_requests:increase3m{model!="unknown"})
            or tap:tokentap_requests:increase3m{model!="unknown"}
          ) unless on (model, outcome)
            tap:tokentap_requests:increase3m{model="other", outcome="client_error"}
      # A client that cancels has had output, and an editor cancels nearly every completion. Once it
      # has paged, any number of requests goes on counting, because clients stay away from a broken
      # server.
      - record: scope:tokentap_outage:increase3m
        expr: |
          sum without (outcome) (scope:tokentap_requests:increase3m{outcome!~"completed|cancelled"})
          > 0.95 * sum without (outcome) (scope:tokentap_requests:increase3m)
          and on (namespace, job, instance, upstream, model) (
            sum without (outcome) (
              scope:tokentap_requests:increase3m{outcome!~"completed|cancelled"}
            ) >= 12
            or ALERTS{alertname="TokentapNothingCompletes", alertstate="firing"}
          )

      # Only the widest scope pages. `for` is longer than the window, so that one burst of mistakes
      # wakes nobody.
      - alert: TokentapNothingCompletes
        expr: |
          scope:tokentap_outage:increase3m{instance="", model=""}
          or on (namespace, job, upstream) scope:tokentap_outage:increase3m{model=""}
          or on (namespace, job, upstream) scope:tokentap_outage:increase3m{instance=""}
          or on (namespace, job, upstream) scope:tokentap_outage:increase3m
        for: 4m
        labels: {severity: page}
        annotations:
          summary: Requests end, and almost none of them completes.
          description: >-
            {{ $value | printf "%.0f" }} requests {{ with $labels.model }}for {{ . }} {{ end }}to
            {{ $labels.upstream }}{{ with $labels.instance }} behind {{ . }}{{ end }} ended without
            completing in the last 3 minutes.
            {{- range printf "scope:tokentap_incident:top{namespace=%q,job=%q,instance=%q,upstream=%q}"
            $labels.namespace $labels.job $labels.instance $labels.upstream | query }}
            Cause: {{ .Labels.cause }}{{ if .Labels.culprit_label }}, from
            {{ .Labels.culprit_label }}={{ printf "%q" .Labels.culprit_value }}{{ end }}.{{ end }}
          runbook_url: docs/runbook.md#tokentapnothingcompletes

      # `for` is as long as the window, so that one step up is no growth.
      - alert: TokentapQueueGrowing
        expr: |
          tokentap_requests_in_flight{phase="waiting"} >= 10
          and 60 * deriv(tokentap_requests_in_flight{phase="waiting"}[10m]) >= 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Requests arrive faster than an upstream starts them.
          description: >-
            {{ $value }} streams wait for a first token from {{ $labels.upstream }} behind
            {{ $labels.instance }}, and the number has risen for 10 minutes.
          runbook_url: docs/runbook.md#tokentapqueuegrowing

      - alert: TokentapCountsEstimated
        expr: |
          (
            sum by (namespace, job, upstream, model, direction) (
              increase(tokentap_token_counts_total{source="estimate"}[1h])
            ) >= 20
          )
          / sum by (namespace, job, upstream, model, direction) (
            increase(tokentap_token_counts_total[1h])
          ) > 0.5
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Most token counts are estimates.
          description: >-
            {{ $value | humanizePercentage }} of the {{ $labels.direction }} counts for
            {{ $labels.model }} on {{ $labels.upstream }} were estimated in the last hour.
          runbook_url: docs/runbook.md#tokentapcountsestimated

  - name: tokentap-forecast
    rules:
      # The replicas needed, and their share of those that have a forecast.
      - record: upstream:tokentap_utilization:sum
        expr: sum by (namespace, job, upstream) (tokentap_utilization_ratio)
      - record: upstream:tokentap_utilization:avg
        expr: avg by (namespace, job, upstream) (tokentap_utilization_ratio)

      # A day's window keeps one ticket open from peak to peak. The count is of minutes.
      - alert: TokentapNearCapacity
        expr: |
          max_over_time(upstream:tokentap_utilization:sum[1d])
          and count_over_time((upstream:tokentap_utilization:avg > 0.85)[1d:1m]) >= 15
        labels: {severity: ticket}
        annotations:
          summary: The daily peak nears the forecast capacity.
          description: >-
            In the last day, the work on {{ $labels.upstream }} filled its replicas to over 85%.
            The peak needed {{ $value | printf "%.1f" }} replicas.
          runbook_url: docs/runbook.md#tokentapnearcapacity

  - name: tokentap-tap
    rules:
      # A target is a tap if it has answered as one. One that has never answered goes by its
      # container's name, or by the end of its job's, since the start of that is a namespace.
      - record: tap:tokentap_up:last
        expr: |
          up and on (job, instance) last_over_time(tokentap_build_info[1d])
          or (up{job=~"(.*[/_-])?tokentap"} or up{container="tokentap"})
          unless max_over_time(up{job=~"(.*[/_-])?tokentap"}[1d]) == 1
          unless max_over_time(up{container="tokentap"}[1d]) == 1

      - alert: TokentapAllDown
        expr: max by (namespace, job) (tap:tokentap_up:last) == 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: No tap answers, so traffic is either failing or unwatched.
          description: Prometheus can scrape no tap of {{ $labels.job }}.
          runbook_url: docs/runbook.md#tokentapalldown

      # An average, so that a tap that keeps crashing does not start `for` anew each time.
      - alert: TokentapDown
        expr: |
          avg_over_time(tap:tokentap_up:last[5m]) < 0.6
          and tap:tokentap_up:last
          and on (namespace, job) tap:tokentap_up:last == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A tap does not answer.
          description: Scrapes of {{ $labels.instance }} keep failing.
          runbook_url: docs/runbook.md#tokentapdown

      # No page: scaling to zero looks the same.
      - alert: TokentapAbsent
        expr: |
          group by (namespace, job) (last_over_time(tokentap_build_info[2h]))
          unless on (namespace, job) tap:tokentap_up:last
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Every tap has left service discovery.
          description: "{{ $labels.job }} had taps within the last two hours, and has none now."
          runbook_url: docs/runbook.md#tokentapabsent

      # A refused connection gets no verdict, so the budget does not see these failures.
      - alert: TokentapRefusingConnections
        expr: rate(tokentap_connections_refused_total[2m]) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: A tap is at its connection limit and turns clients away.
          description: "{{ $labels.instance }} refuses {{ $value | humanize }} connections a second."
          runbook_url: docs/runbook.md#tokentaprefusingconnections

      # A request that matches no upstream has neither an outcome nor a verdict.
      - alert: TokentapNothingRouted
        expr: |
          sum by (namespace, job) (increase(tokentap_requests_unrouted_total[3m])) >= 12
          unless
            sum by (namespace, job) (increase(tokentap_requests_started_total[3m]))
            > 0.05 * sum by (namespace, job) (increase(tokentap_requests_unrouted_total[3m]))
        for: 4m
        labels: {severity: page}
        annotations:
          summary: Almost every request matches no upstream, and gets a 502.
          description: >-
            The taps of {{ $labels.job }} found no upstream for {{ $value | printf "%.0f" }}
            requests in the last 3 minutes, and routed almost none.
          runbook_url: docs/runbook.md#tokentapnothingrouted

      - alert: TokentapRequestsUnrouted
        expr: sum by (namespace, job) (increase(tokentap_requests_unrouted_total[5m])) >= 5
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Some requests keep matching no upstream, and get a 502.
          description: >-
            The taps of {{ $labels.job }} found no upstream for {{ $value | printf "%.0f" }}
            requests in the last 5 minutes.
          runbook_url: docs/runbook.md#tokentaprequestsunrouted

      # Pauses can be too rare to move the median, and they cause no miss that another alert sees.
      - alert: TokentapLagging
        expr: |
          quantile_over_time(0.5, tokentap_event_loop_lag_seconds[5m]) > 0.05
          or (
            max_over_time(tokentap_event_loop_lag_seconds[5m])
            and rate(tokentap_paused_seconds_total[2m]) > 0.02
          )
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A tap is short of CPU, which delays tokens and skews its measures.
          description: "{{ $labels.instance }} runs up to {{ $value | humanizeDuration }} late."
          runbook_url: docs/runbook.md#tokentaplagging

      - alert: TokentapReloadFailed
        expr: tokentap_config_last_reload_successful == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A tap rejected its configuration, and would not start with it.
          description: "{{ $labels.instance }} still runs on its previous configuration."
          runbook_url: docs/runbook.md#tokentapreloadfailed

      - alert: TokentapLosingRecords
        expr: |
          increase(
            tokentap_meter_faults_total{reason=~"log_queue_full|log_write_failed|span_.+|panic"}[15m]
          ) > 0
        labels: {severity: ticket}
        annotations:
          summary: A tap fails to record some requests. Traffic is not affected.
          description: "{{ $labels.instance }} counted {{ $labels.reason }} in the last 15 minutes."
          runbook_url: docs/runbook.md#tokentaplosingrecords
