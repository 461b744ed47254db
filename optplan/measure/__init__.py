"""Times plans on real ranks."""

import optplan.runtime  # noqa: F401  (says what to install if torch is missing)
