import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The developer's own settings must not reach the programs under test.
for name in [name for name in os.environ if name.startswith(("KVHOME_", "OTEL_"))]:
    del os.environ[name]
