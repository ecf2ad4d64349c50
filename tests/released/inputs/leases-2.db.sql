PRAGMA application_id = 0;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE lease_gpus (
            lease INTEGER NOT NULL REFERENCES leases,
            host_key TEXT NOT NULL,
            gpu_key TEXT NOT NULL,
            gpu TEXT NOT NULL,
            model TEXT,
            profile TEXT,
            share REAL NOT NULL, among INTEGER,
            PRIMARY KEY (lease, gpu_key)
        );
INSERT INTO "lease_gpus" VALUES(1,'node3','gpu-0000000c','GPU-0000000c','A100',NULL,1.0,NULL);
INSERT INTO "lease_gpus" VALUES(2,'node7','any-1','any-1','T4',NULL,1.0,NULL);
INSERT INTO "lease_gpus" VALUES(2,'node7','any-2','any-2','T4',NULL,1.0,NULL);
CREATE TABLE lease_log (
            id INTEGER PRIMARY KEY,
            lease INTEGER NOT NULL REFERENCES leases,
            time INTEGER NOT NULL,
            actor TEXT NOT NULL,
            action TEXT NOT NULL,
            old_end INTEGER,
            new_end INTEGER NOT NULL,
            reason TEXT
        );
INSERT INTO "lease_log" VALUES(1,1,1772323200,'root','add',NULL,1772452800,'thesis');
INSERT INTO "lease_log" VALUES(2,2,1772323200,'root','add',NULL,1774137600,'course');
CREATE TABLE leases (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            owner TEXT NOT NULL,
            reason TEXT NOT NULL,
            machine TEXT NOT NULL,
            start INTEGER NOT NULL,
            expires INTEGER NOT NULL CHECK (expires > start),
            accounting_group TEXT,
            project TEXT,
            released INTEGER
        , enforced INTEGER);
INSERT INTO "leases" VALUES(1,'user2','thesis','node3',1772323200,1772452800,NULL,NULL,NULL,NULL);
INSERT INTO "leases" VALUES(2,'user5','course','node7',1772323200,1774137600,NULL,NULL,NULL,NULL);
CREATE INDEX lease_gpus_by_gpu ON lease_gpus (host_key, gpu_key);
CREATE INDEX leases_by_expiry ON leases (expires);
CREATE INDEX leases_by_start ON leases (start);
CREATE INDEX lease_log_by_lease ON lease_log (lease);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('leases',2);
COMMIT;
