-- Divides each row of the allocation table among the kinds of `report idle`. The parts add up to the row.
-- `findings` has what assessment.py found for one device of one run; period.py describes its columns.

-- The measured seconds of a row from `low` to `high`. A row's idle seconds are counted before its used ones.
CREATE OR REPLACE MACRO measured_as(kind, is_loss, low, high, idle) AS {
    'kind': kind, 'is_loss': is_loss,
    'idle': least(high, idle) - least(low, idle), 'used': greatest(high, idle) - greatest(low, idle),
    'unmeasured': 0::DOUBLE, 'suspended': 0::DOUBLE, 'reserved': 0::DOUBLE};
CREATE OR REPLACE MACRO unmeasured_as(kind, is_loss, unmeasured, suspended, reserved) AS {
    'kind': kind, 'is_loss': is_loss, 'idle': 0::DOUBLE, 'used': 0::DOUBLE,
    'unmeasured': unmeasured::DOUBLE, 'suspended': suspended::DOUBLE, 'reserved': reserved::DOUBLE};

-- The seconds of each kind of idle period that lie in a row.
CREATE OR REPLACE TABLE period_seconds AS
SELECT run, position, row_since,
    sum(seconds) FILTER (kind = 'slow-start') AS slow_start,
    sum(seconds) FILTER (kind = 'stalled') AS stalled,
    sum(seconds) FILTER (kind = 'went-idle') AS went_idle
FROM (
    SELECT run, position, a.since AS row_since, kind,
        seconds * greatest(least(a.until, p.until) - greatest(a.since, p.since), 0) / (p.until - p.since) AS seconds
    FROM (SELECT run, position, unnest(periods, recursive := true) FROM findings) p
    JOIN (SELECT DISTINCT run, position, since, until FROM allocations) a USING (run, position))
GROUP BY ALL;

CREATE OR REPLACE TABLE short_vacancies AS
SELECT reservation FROM lease_allocations
GROUP BY reservation HAVING sum(until - since) < getvariable('idle').longer_than;

-- Surplus GPUs take their part first, then the idle periods. The rest has the kind of the whole device.
CREATE OR REPLACE VIEW idle_allocations AS
WITH bounds AS (
    SELECT a.*, f.device_kind, f.unmeasured_kind, coalesce(f.use, run_average) AS use_at_work,
        used + idle AS measured, gpus * (1 - coalesce(f.surplus_part, 0)) AS own_gpus,
        measured * coalesce(f.surplus_part, 0) AS to_surplus,
        least(to_surplus + own_gpus * coalesce(slow_start, 0), measured) AS to_slow_start,
        least(to_slow_start + own_gpus * coalesce(stalled, 0), measured) AS to_stalled,
        least(to_stalled + own_gpus * coalesce(went_idle, 0), measured) AS to_went_idle
    FROM allocations a
    LEFT JOIN findings f ON f.run = a.run AND f.position = a.position
    LEFT JOIN period_seconds p ON p.run = a.run AND p.position = a.position AND p.row_since = a.since
    WHERE selected),
parts AS (
    SELECT * EXCLUDE (used, idle, unmeasured, suspended, reserved, held), unnest([
        measured_as('surplus', true, 0, to_surplus, idle),
        measured_as('slow-start', true, to_surplus, to_slow_start, idle),
        measured_as('stalled', true, to_slow_start, to_stalled, idle),
        measured_as('went-idle', true, to_stalled, to_went_idle, idle),
        measured_as(coalesce(device_kind, if(use_at_work < getvariable('idle').underused, 'underused', 'busy')),
            device_kind NOTNULL, to_went_idle, measured, idle),
        unmeasured_as(coalesce(unmeasured_kind, if(reason IS NULL, 'transfer', 'no-readings')),
            unmeasured_kind NOTNULL, greatest(unmeasured - suspended, 0), 0, 0),
        unmeasured_as('suspended', run_suspended >= getvariable('idle').longer_than, suspended, suspended, 0),
        unmeasured_as('reserved', reservation NOT IN (FROM short_vacancies), 0, 0, reserved)
    ]) AS part_of_row
    FROM bounds)
SELECT *, used + idle + unmeasured AS held
FROM (SELECT * EXCLUDE (part_of_row), unnest(part_of_row) FROM parts)
WHERE used + idle + unmeasured + reserved > 1e-4 AND (is_loss OR getvariable('idle').every_hour);
