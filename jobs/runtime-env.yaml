# For `ray job submit --runtime-env jobs/runtime-env.yaml --working-dir .`, and `raytrain submit --runtime-env`.
# The nodes must have raytrain's dependencies, as the image from jobs/Dockerfile does. If they do not, add:
#   pip: [the dependencies in pyproject.toml, at the versions in constraints.txt]
# Ray shows a runtime environment to all who can reach its dashboard, so put no credentials here.
excludes: [.venv, runs, tests, docs, benchmarks]
env_vars:
  # `ray job stop` sends SIGTERM, and kills this many seconds later. A checkpoint is saved in between.
  RAY_JOB_STOP_WAIT_TIME_S: "120"
