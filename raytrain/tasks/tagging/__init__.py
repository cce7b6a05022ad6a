"""Token classification: a BIO tag for each token, from the rows that extraction reads."""
