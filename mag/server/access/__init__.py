"""Who may do what: keys, accounts, `Host` and `Origin`."""
