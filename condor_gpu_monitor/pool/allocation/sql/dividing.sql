-- Divides holdings into pieces in which nothing changes: not the span, the part charged, or the lease.

-- Each span under each UTC day that it touches, so that a hash join finds the span of a moment.
CREATE TABLE span_days AS
SELECT span, since AS span_since, until AS span_until, day, month,
    unnest(range(floor(since / 86400)::BIGINT, ceil(until / 86400)::BIGINT)) AS utc_day
FROM spans;

-- Cuts the intervals of a relation where a span ends.
CREATE MACRO cut_at_spans(intervals) AS TABLE
SELECT spread.* EXCLUDE (span) REPLACE (
    greatest(spread.since, spans.since) AS since, least(spread.until, spans.until) AS until)
FROM (
    SELECT i.*, unnest(range(opening.span, closing.span + 1)) AS span
    FROM query_table(intervals) i
    JOIN span_days opening ON opening.utc_day = floor(i.since / 86400)::BIGINT
        AND opening.span_since <= i.since AND i.since < opening.span_until
    JOIN span_days closing ON closing.utc_day = ceil(i.until / 86400)::BIGINT - 1
        AND closing.span_since < i.until AND i.until <= closing.span_until) spread
JOIN spans USING (span);

-- The holdings that are shared or fill a lease, with adjoining intervals that are alike joined into one.
CREATE TABLE changing_holdings AS
WITH changes AS (
    FROM leased_holdings
    UNION ALL SELECT *, NULL, 1 FROM shared_holdings ANTI JOIN leased_holdings USING (holding)),
chained AS (
    SELECT *, round(until - sum(until - since) OVER (
        PARTITION BY holding, charged, lease, fraction ORDER BY since), 3) AS chain
    FROM changes)
SELECT holding, min(since) AS since, max(until) AS until, charged, lease, fraction
FROM chained GROUP BY holding, charged, lease, fraction, chain;

-- Those, and the holdings that cross an end of the period or of a span. All others stay whole.
CREATE TABLE to_divide AS
FROM changing_holdings
UNION ALL
SELECT holding, since, until, 1, NULL, 1
FROM holdings
JOIN span_days ON utc_day = floor(since / 86400)::BIGINT AND span_since <= since AND since < span_until
ANTI JOIN changing_holdings USING (holding)
WHERE started > 0 AND (started < since OR least(until, span_until) < ended);

CREATE TABLE pieces AS SELECT row_number() OVER () AS piece, * FROM cut_at_spans('to_divide');
CREATE VIEW divided_runs AS SELECT (holding >> 32)::BIGINT AS run FROM pieces;

-- The pieces with their seconds on one GPU, as apportioning.sql works them out.
CREATE TABLE apportioned (
    holding HUGEINT, since DOUBLE, until DOUBLE, charged DOUBLE, lease BIGINT, fraction DOUBLE,
    is_first BOOLEAN, piece_suspended DOUBLE, measured DOUBLE, average DOUBLE);

-- Each pair of digits that a step can have in a timeline, with its value, which is valid from 0 to 1.
CREATE VIEW timeline_values AS
WITH digits AS (
    SELECT unnest(range(64)) AS number,
        unnest(string_split('ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_', '')) AS digit)
SELECT high.digit || low.digit AS digits, (high.number * 64 + low.number) / 4000 AS value
FROM digits high, digits low;

-- A timeline's steps, beside each row of a relation that has the columns `timeline`, `started` and `ended`.
-- docs/attributes.md describes the encoding. The node's clock may differ from the access point's, so the
-- steps are moved to lie within the run. `step_average` is per GPU, and NULL where nothing was measured.
CREATE MACRO timeline_steps(relation) AS TABLE
SELECT s.* EXCLUDE (length, width, origin, averages, parts),
    origin + step * width AS step_since,
    least(origin + least((step + 1) * width, length), ended) AS step_until,
    a.value AS step_average,
    if(step_average IS NULL, 0, (step_until - step_since) * coalesce(p.value, 1)) AS step_measured
FROM (
    SELECT * EXCLUDE (fields), unnest(range(strlen(averages) // 2)) AS step
    FROM (
        SELECT * EXCLUDE (timeline), string_split(timeline, ',') AS fields,
            fields[2]::DOUBLE AS length, fields[3]::DOUBLE AS width, fields[4] AS averages, fields[5] AS parts,
            greatest(started, least(fields[1]::DOUBLE, ended - length)) AS origin
        FROM query_table(relation) WHERE timeline != '')) s
LEFT JOIN timeline_values a ON a.digits = substr(averages, 2 * step + 1, 2)
LEFT JOIN timeline_values p ON p.digits = substr(parts, 2 * step + 1, 2)
WHERE step_until > step_since;
