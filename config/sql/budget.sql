-- The rows of `tokentap budget --by tenant --format csv`, from a table or view `requests` that has
-- one column for each field of the request log. Edit the three lines marked "Choose".
--
-- Tested with DuckDB. Other warehouses have their own ways to read a label and to find a local day.
WITH distinct_requests AS (
    -- Logs that overlap count once. One tap never gives two requests the same arrival, to the
    -- microsecond, and the same length, to the nanosecond.
    SELECT DISTINCT
        "time", instance, elapsed_seconds, request_id, upstream, verdict,
        coalesce(slo, 'default') AS slo,
        1 - CAST(coalesce(slo_target, 0.99) AS DECIMAL(18, 9)) AS allowance,
        nullif(labels['tenant'], '') AS "group" -- Choose: a label, model, instance, or NULL.
    FROM requests
    WHERE true -- Choose: the interval, the customer, and the maintenance to leave out.
),
days AS (
    SELECT
        upstream, slo, "group",
        CAST("time" AT TIME ZONE 'UTC' AS DATE) AS "day", -- Choose: the time zone.
        count(*) FILTER (WHERE verdict <> 'excluded') AS judged,
        count(*) FILTER (WHERE verdict NOT IN ('good', 'excluded')) AS misses,
        coalesce(sum(allowance) FILTER (WHERE verdict <> 'excluded'), 0) AS allowed,
        count(*) FILTER (WHERE verdict = 'slow_start') AS slow_start,
        count(*) FILTER (WHERE verdict = 'stalled') AS stalled,
        count(*) FILTER (WHERE verdict = 'slow_tokens') AS slow_tokens,
        count(*) FILTER (WHERE verdict = 'slow_total') AS slow_total,
        count(*) FILTER (WHERE verdict = 'failed') AS failed,
        count(*) FILTER (WHERE verdict = 'excluded') AS excluded
    FROM distinct_requests
    GROUP BY 1, 2, 3, 4
),
lines AS (
    SELECT *,
        sum(misses) OVER (PARTITION BY upstream, slo, "group" ORDER BY "day") AS misses_so_far,
        sum(allowed) OVER (PARTITION BY upstream, slo, "group") AS allowed_in_all
    FROM days
    UNION ALL
    SELECT
        upstream, slo, "group", NULL, sum(judged), sum(misses), sum(allowed), sum(slow_start),
        sum(stalled), sum(slow_tokens), sum(slow_total), sum(failed), sum(excluded),
        sum(misses), sum(allowed)
    FROM days
    GROUP BY 1, 2, 3
)
SELECT
    upstream, slo, "group", "day", judged, misses,
    1 - CAST(misses AS DOUBLE) / nullif(judged, 0) AS attainment,
    1 - CAST(allowed AS DOUBLE) / nullif(judged, 0) AS target,
    misses / nullif(CAST(allowed AS DOUBLE), 0) AS budget_used,
    CAST(allowed AS DOUBLE) AS misses_allowed,
    1 - misses_so_far / nullif(CAST(allowed_in_all AS DOUBLE), 0) AS budget_left,
    slow_start, stalled, slow_tokens, slow_total, failed, excluded
FROM lines
ORDER BY upstream, slo, "group" NULLS FIRST, "day" NULLS FIRST;
