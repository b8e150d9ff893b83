#!/usr/bin/env bash
# Runs a worker and the development server until Ctrl-C. Arguments go to `runserver`.
set -e
cd "$(dirname "$0")"

python manage.py migrate
python manage.py postroad worker &
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
python manage.py runserver "$@"
