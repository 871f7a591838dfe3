"""What the black-box tests and the conformance suites need to run the real binary."""
