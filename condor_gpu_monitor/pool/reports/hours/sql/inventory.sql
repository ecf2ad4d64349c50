-- What runs and leases leave of an inventory's GPUs in each span is unknown.
-- `inventory` has a `kind` for each machine and model, and `inventory_kinds` that of each run and lease.
INSERT INTO unheld BY NAME
WITH holders AS (
    SELECT machine, model, profile, span_since, held * boards AS seconds
    FROM held_allocations WHERE since < getvariable('sampled_since')
    UNION ALL
    SELECT machine, model, profile, span_since, amount * share * (until - since)
    FROM unheld JOIN span_days ON utc_day = floor(since / 86400)::BIGINT AND span_since <= since AND since < span_until
    WHERE since < getvariable('sampled_since')),
taken AS (
    SELECT kind, span_since, sum(seconds) AS taken
    FROM (SELECT machine, model, profile, span_since, sum(seconds) AS seconds FROM holders GROUP BY ALL) h
    JOIN inventory_kinds k ON lower(k.machine) = lower(h.machine)
        AND k.model IS NOT DISTINCT FROM h.model AND k.profile IS NOT DISTINCT FROM h.profile
    GROUP BY ALL),
listed AS (
    SELECT kind, span_since, machine, model, profile, min(since) AS since, max(until) AS until,
        sum(gpus * (until - since)) AS seconds
    FROM cut_at_spans('inventory')
    JOIN span_days ON utc_day = floor(since / 86400)::BIGINT AND span_since <= since AND since < span_until
    GROUP BY ALL)
SELECT machine, model, profile, 1 AS share, since, until, 'unknown' AS cause,
    (seconds - coalesce(taken, 0)) / (until - since) AS amount
FROM listed LEFT JOIN taken USING (kind, span_since) WHERE amount > 0;

-- A lease that names no model is of the one that is listed for its machine.
UPDATE unheld SET model = i.model
FROM inventory_kinds k JOIN (SELECT kind, min(model) AS model FROM inventory GROUP BY kind) i USING (kind)
WHERE unheld.model IS NULL AND device IS NULL AND k.model IS NULL AND k.machine = lower(unheld.machine);
