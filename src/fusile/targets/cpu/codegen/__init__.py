"""A small typed language that emits vector LLVM IR. No IR text is written outside this package."""
