"""The patients, sessions, scans and masks in a folder."""
