-- A run whose ad names no GPU takes its hours out of those of its machine, or else of the pool, in the same span:
-- first where the samples show its job, then from unknown time, and then from free time.
-- It runs for the runs whose machine is known, and then for the rest.

CREATE OR REPLACE MACRO unplaced_scope(machine) AS if(getvariable('by_machine'), lower(machine), '');
CREATE OR REPLACE MACRO unplaced_turn(cause) AS list_position(['unplaced', 'unknown', 'free', 'stranded'], cause);

CREATE OR REPLACE TABLE kept_parts AS
WITH owed AS (
    SELECT unplaced_scope(machine) AS scope, span_since, sum(held * boards) AS owed
    FROM held_allocations
    WHERE device IS NULL AND (machine NOTNULL) = getvariable('by_machine')
        AND (machine IS NULL OR since >= getvariable('sampled_since'))
    GROUP BY ALL),
available AS (
    SELECT unplaced_scope(machine) AS scope, span_since, unplaced_turn(cause) AS turn,
        sum(amount * share * (until - since)) AS seconds
    FROM unheld JOIN span_days ON utc_day = floor(since / 86400)::BIGINT AND span_since <= since AND since < span_until
    WHERE turn NOTNULL GROUP BY ALL)
SELECT scope, span_since, span_until, turn,
    greatest(0, least(1, (sum(seconds) OVER (PARTITION BY scope, span_since ORDER BY turn) - owed) / seconds)) AS kept
FROM available JOIN owed USING (scope, span_since)
JOIN (SELECT DISTINCT span_since, span_until FROM span_days) USING (span_since)
WHERE seconds > 0;

UPDATE unheld SET amount = amount * kept FROM kept_parts
WHERE kept < 1 AND scope = unplaced_scope(machine) AND turn = unplaced_turn(cause)
    AND span_since <= since AND since < span_until;
