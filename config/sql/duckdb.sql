-- Shows DuckDB the request logs in the variable `logs` as the view that budget.sql reads.
CREATE VIEW requests AS
SELECT * FROM read_ndjson(getvariable('logs'), columns = {
    "time": 'TIMESTAMPTZ', instance: 'VARCHAR', upstream: 'VARCHAR', model: 'VARCHAR',
    slo: 'VARCHAR', slo_target: 'DOUBLE', labels: 'MAP(VARCHAR, VARCHAR)', verdict: 'VARCHAR',
    elapsed_seconds: 'DOUBLE', request_id: 'VARCHAR'
});
