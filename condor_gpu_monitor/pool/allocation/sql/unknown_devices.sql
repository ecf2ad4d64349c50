-- A run whose device is unknown may have been on its holder's lease, which must not pay for that time again.
-- It takes vacant GPUs at the time at which it ran, among the leases of one owner or top-level group.
CREATE TABLE on_unknown_devices AS
WITH holders AS (
    SELECT *, if(holder_group = '', 'user ' || holder_user, split_part(holder_group, '.', 1)) AS holder_scope
    FROM reservations),
unplaced AS (FROM paid_gpus WHERE device IS NULL),
candidates AS (
    SELECT holding, holder_scope, reservation, gpu_set, h.since, h.until, started, ended, place, u.machine
    FROM unplaced u JOIN holders h ON job_user = holder_user AND job_user != ''
    UNION ALL
    SELECT holding, holder_scope, reservation, gpu_set, h.since, h.until, started, ended, place, u.machine
    FROM unplaced u JOIN holders h ON split_part(job_group, '.', 1) = holder_scope
    WHERE is_for('', holder_group, '', job_group)),
chosen AS (
    SELECT holding, arg_min(holder_scope, reservation) AS scope FROM candidates
    WHERE since < ended AND started < until
        AND (machine IS NULL OR hash(gpu_set, place) IN (SELECT hash(gpu_set, place) FROM fitting_places))
    GROUP BY holding)
SELECT * FROM chosen JOIN unplaced USING (holding)
UNION ALL BY NAME
SELECT holder_scope AS scope, reservation, v.since, v.until, v.gpus
FROM vacant_gpus v JOIN holders USING (reservation)
WHERE holder_scope IN (SELECT scope FROM chosen) AND v.gpus > 1e-3;

CREATE TABLE second_fill AS FROM fill_leases('on_unknown_devices');

INSERT INTO fills FROM second_fill WHERE holding IS NOT NULL;

UPDATE vacant_gpus SET gpus = 0 WHERE reservation IN (SELECT reservation FROM second_fill);

INSERT INTO vacant_gpus BY NAME
SELECT reservation, since, until, round(unfilled, 9) AS gpus, 0 AS down FROM second_fill WHERE unfilled > 1e-3;
