"""Is not on trial. It does other work at the shop: each call in its argument, once."""

import json
import sys

from client import ShopError, send

for errand in json.loads(sys.argv[1]):
    try:
        print(send(**errand).decode())
    except ShopError as error:
        print(error)
