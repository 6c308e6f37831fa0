"""`ptrt adapt`: learning a site's protocol as a profile."""
