import sys

from docs.website.build import ROOT, SiteError, build

try:
    build(ROOT, ROOT / "build/site")
except SiteError as error:
    sys.exit(str(error))
print(f"Open {(ROOT / 'build/site/index.html').as_uri()}")
