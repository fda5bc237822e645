/* What the parts of the mock share. Functions named mock_* are the tests' controls. */
#pragma once
#include <stddef.h>

/* Adds a line to the trace, if one is being written. */
void mock_record(const char *kind, const char *name);
/* Records what a real GPU would have refused or got wrong, whether or not a trace is being written. */
void mock_fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
