"""Which labels to buy, from whom, and the ledger of what was bought."""
