"""Makes the Postgres store's tables, for an application whose role may not."""

import argparse

from essessey_sync.errors import EssesseyError
from essessey_sync.stores.postgres.store import PostgresEventStore


def main() -> None:
    parser = argparse.ArgumentParser("python -m essessey_sync.stores.postgres", description=__doc__)
    parser.add_argument("url", help="the store's URL, with a role that may create tables")
    parser.add_argument("--grant", metavar="ROLE", help="the application's role")
    arguments = parser.parse_args()
    try:
        with PostgresEventStore(arguments.url) as store:
            store.create_tables(grant=arguments.grant)
    except (EssesseyError, ModuleNotFoundError) as error:
        parser.exit(1, f"{error}\n")
    print("The store's tables are ready.")


if __name__ == "__main__":
    main()
