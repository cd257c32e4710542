"""Which implementation runs a call: the record, the registry, rules, tuning tables and the self-check."""
