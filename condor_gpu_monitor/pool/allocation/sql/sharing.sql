-- Who pays where several jobs hold one device at once, so that no moment of it is charged twice.

-- Most holdings are alone on their device, and pay in full. These are the others.
-- A job that was suspended may have made way for another, so it pays last, as a backfill job does.
CREATE TABLE overlapping AS
SELECT hash(device) AS scope, holding, since, until, part, backfill OR run_suspended > 0 AS pays_last
FROM holdings
WHERE device IS NOT NULL AND NOT flocked
WINDOW in_turn AS (PARTITION BY hash(device) ORDER BY since, holding)
QUALIFY until > lead(since) OVER in_turn
    OR since < max(until) OVER (in_turn ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);

-- Primary jobs pay for their shares, and the others for what they leave. Jobs that together claim more
-- than there is divide it in proportion. Shares such as 0.3333 are rounded, so a thousandth counts as nothing.
CREATE VIEW divided_devices AS
WITH claims AS (
    SELECT holding, since, until, pays_last,
        coalesce(sum(part) FILTER (NOT pays_last) OVER segment, 0) AS first_claim,
        sum(part) FILTER (pays_last) OVER segment AS last_claim
    FROM segments('overlapping')
    WINDOW segment AS (PARTITION BY segment))
SELECT holding, since, until,
    round(CASE
        WHEN NOT pays_last THEN if(first_claim < 1.001, 1, 1 / first_claim)
        WHEN first_claim > 0.999 THEN 0
        WHEN first_claim + last_claim < 1.001 THEN 1
        ELSE (1 - first_claim) / last_claim
    END, 12) AS charged
FROM claims;

INSERT INTO shared_holdings
FROM divided_devices QUALIFY min(charged) OVER (PARTITION BY holding) < 1;

DROP TABLE overlapping;
