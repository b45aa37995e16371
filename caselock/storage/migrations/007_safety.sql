-- Of a live case with a negative first call and no flag: the probability of a second review all the same,
-- and whether it was drawn.
ALTER TABLE decisions ADD COLUMN second_review_audit_probability DOUBLE;
ALTER TABLE decisions ADD COLUMN second_review_audited BOOLEAN;

-- The machine's boot id and seconds since boot, from which the time is recovered if the clock was wrong.
ALTER TABLE audit ADD COLUMN uptime VARCHAR;

ALTER TABLE quarantine ADD COLUMN code VARCHAR;       -- the cause; null in rows from before this format
ALTER TABLE quarantine ADD COLUMN patient_id VARCHAR; -- in capitals, of a well-formed prospective case row

-- True for a version from a last row without a line terminator, whose last value may be truncated.
ALTER TABLE cases ADD COLUMN unconfirmed BOOLEAN;
ALTER TABLE profiles ADD COLUMN unconfirmed BOOLEAN;

-- Outcomes that match no case, and that a person has closed.
CREATE TABLE outcome_dismissals (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    outcome_key BIGINT NOT NULL,
    note VARCHAR NOT NULL
);
