-- Rows are only ever appended. Every table has `key`, which numbers its rows from 1, and `event`, the
-- audit event that wrote them. Keys are not declared: an index would quadruple the cost of an insert,
-- and there is only ever one writer.

CREATE TABLE audit (
    event BIGINT NOT NULL,
    recorded_at TIMESTAMPTZ NOT NULL,
    actor VARCHAR NOT NULL,
    action VARCHAR NOT NULL,
    seals VARCHAR NOT NULL,    -- JSON: for each table written, its row count and digest
    digest VARCHAR NOT NULL    -- of the columns above and the previous event's digest
);

CREATE TABLE batches (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    kind VARCHAR,
    cohort VARCHAR,            -- if one was named
    file_name VARCHAR NOT NULL,
    file_sha256 VARCHAR,
    received BIGINT NOT NULL,
    accepted BIGINT NOT NULL,
    repeated BIGINT NOT NULL,
    quarantined BIGINT NOT NULL,
    checks VARCHAR NOT NULL,   -- JSON: failed rows for each check
    rejection VARCHAR          -- why a file in the inbox could not be taken
);

-- One row for each version of a case. The study's own columns are added as "number:NAME" and "text:NAME".
CREATE TABLE cases (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    file_row BIGINT NOT NULL,
    replaces BIGINT,           -- the previous version
    held BOOLEAN NOT NULL,     -- stands for a quarantined re-send: it has no inputs, so it goes to review
    match_id VARCHAR NOT NULL, -- case_id in capitals
    case_id VARCHAR NOT NULL,
    patient_id VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    accessioned_at TIMESTAMPTZ
);

CREATE TABLE outcomes (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    file_row BIGINT NOT NULL,
    match_id VARCHAR NOT NULL,
    case_id VARCHAR NOT NULL,
    endpoint VARCHAR NOT NULL,
    label BOOLEAN NOT NULL,
    reported_at TIMESTAMPTZ,
    ranked_at TIMESTAMPTZ NOT NULL -- of a case's reports the latest by this stands, then the last recorded
);

CREATE TABLE quarantine (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    file_row BIGINT NOT NULL,
    kind VARCHAR NOT NULL,
    match_id VARCHAR,
    case_id VARCHAR,
    endpoint VARCHAR,
    reported_at TIMESTAMPTZ,
    reason VARCHAR NOT NULL,
    cells VARCHAR NOT NULL     -- JSON: the row as written
);

CREATE TABLE releases (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    quarantine_key BIGINT NOT NULL,
    status VARCHAR NOT NULL,   -- corrected, quarantined again or dismissed
    note VARCHAR
);

CREATE TABLE models (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    endpoint VARCHAR NOT NULL,
    digest VARCHAR NOT NULL,
    record VARCHAR NOT NULL    -- JSON
);

CREATE TABLE locks (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    endpoint VARCHAR NOT NULL,
    digest VARCHAR NOT NULL,   -- of the record; the lock's id
    record VARCHAR NOT NULL    -- JSON
);

-- The case versions and outcomes that the model or lock of the same event was made from.
CREATE TABLE members (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    case_key BIGINT NOT NULL,
    outcome_key BIGINT NOT NULL,
    score DOUBLE               -- of a calibration case
);

CREATE TABLE decisions (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    case_key BIGINT NOT NULL,
    lock_key BIGINT NOT NULL,
    score DOUBLE,
    zone VARCHAR NOT NULL,
    second_review BOOLEAN NOT NULL,
    reason VARCHAR NOT NULL,
    development_patient BOOLEAN NOT NULL,
    mode VARCHAR NOT NULL,
    audit_probability DOUBLE,  -- of a live rule-out: its chance of being read all the same
    audited BOOLEAN            -- and whether it was drawn
);

CREATE TABLE changes (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    kind VARCHAR NOT NULL,     -- mode, suspend, resume or unblinding
    value VARCHAR NOT NULL,    -- the mode, the zone, or what was shown
    endpoint VARCHAR,
    reason VARCHAR,
    audit_secret VARCHAR       -- drawn on first going live
);

CREATE TABLE withdrawals (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    patient_id VARCHAR NOT NULL, -- in capitals
    reason VARCHAR NOT NULL
);

-- caselock.toml, each time that it is used after a change, so that a past report needs no past file.
CREATE TABLE settings (
    key BIGINT NOT NULL,
    event BIGINT NOT NULL,
    record VARCHAR NOT NULL    -- JSON
);
