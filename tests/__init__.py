"""The tests. A process that a test starts, and that imports from this package, joins the test's store of graphs."""

import os

STORE_VARIABLE = "ORT_TRAINER_TEST_GRAPHS"  # names the store's folder while a test may use it

if STORE_VARIABLE in os.environ:
    from tests import stored_graphs

    stored_graphs.install()
