"""`onceproof up`: a user's own app on the local stack."""
