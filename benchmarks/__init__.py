"""Times fp8overlap beside other libraries. See README.md."""
