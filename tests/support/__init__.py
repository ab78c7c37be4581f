"""The test harness. Workers import it too, so nothing heavy is loaded here."""
