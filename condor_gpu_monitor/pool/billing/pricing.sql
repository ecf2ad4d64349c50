-- The rate for each payer's time on each kind of GPU in each span, and the part of that time in each tier.
-- charges.py makes the tables that this reads.

-- A profile's price is for the slice, and a model's for the board. A payer's hours at one rate fill its
-- tiers anew each month, and each kind of hour has its proportional part of each tier.
CREATE OR REPLACE TABLE prices AS
WITH rated AS (
    SELECT payer, b.model, b.profile, b.span_since, month, rate, by_slice,
        sum(if(by_slice, device_seconds, board_seconds)) OVER (PARTITION BY payer, rate, month) AS seconds
    FROM billed_time b JOIN chosen_rates c ON c.span_since IS NOT DISTINCT FROM b.span_since
        AND c.model IS NOT DISTINCT FROM b.model AND c.profile IS NOT DISTINCT FROM b.profile),
bounded AS (
    SELECT *, lead(floor, 1, 'inf'::DOUBLE) OVER (PARTITION BY rate, month ORDER BY tier) AS ceiling FROM tiers)
SELECT payer, model, profile, span_since, rated.rate, by_slice, tier, price,
    if(seconds > 0, greatest(least(seconds, ceiling) - floor, 0) / seconds, 0) AS tier_part
FROM rated JOIN bounded ON bounded.rate = rated.rate AND bounded.month IS NOT DISTINCT FROM rated.month;
