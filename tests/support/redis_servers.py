"""Redis as it is hosted: a cluster of three shards, and a primary and a replica behind Sentinel.

Each is a context manager with a `url`, and can `stop` and `start` again like a single server.
"""

from contextlib import ExitStack
from pathlib import Path

from redis import Redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tests.support.servers import Server, free_port, program, redis_server
from tests.support.waiting import wait_until

HOST = "127.0.0.1"
_SLOTS = 16384
_REPLICATE_AT_ONCE = "--repl-diskless-sync-delay", 0


def ask(server, *words, password=None):
    """Return the raw reply to one command."""
    settings = {"protocol": 2, "socket_timeout": 20, "retry": Retry(NoBackoff(), 0)}
    with Redis(HOST, server.port, password=password, decode_responses=True, **settings) as client:
        client.response_callbacks.clear()
        return client.execute_command(*words)


def is_primary(server):
    return ask(server, "ROLE")[0] == "master"


def wait_for_replica(primary):
    """Return once a replica acknowledges what it gets, which is later than its link is up."""
    with Redis(HOST, primary.port, socket_timeout=30) as client:
        wait_until(lambda: client.info("replication").get("slave0", {}).get("state") == "online")
        assert client.wait(1, 20_000) == 1


class _Servers:
    def __init__(self, directory, *options):
        self._directory = Path(directory)
        self._options = *_REPLICATE_AT_ONCE, *options
        self._stack = ExitStack()
        self.nodes = []

    def __enter__(self):
        try:
            self._set_up()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *failure):
        self._stack.__exit__(*failure)

    def stop(self):
        for node in self.nodes:
            node.stop()

    def start(self):
        for node in self.nodes:
            node.start()

    def _add_node(self, *options):
        folder = self._directory / f"node-{len(self.nodes)}"
        folder.mkdir()
        self.nodes.append(self._stack.enter_context(redis_server(folder, *self._options, *options)))
        return self.nodes[-1]


class RedisShards(_Servers):
    """Three primaries. `url` names the first, whichever has the store's slot."""

    def start(self):
        super().start()
        self._wait_until_whole()

    def owner_of(self, key):
        slot = key_slot(key.encode())
        node = next(node for node in self.nodes if node.process.poll() is None)
        ranges = ask(node, "CLUSTER", "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def add_replica(self, primary):
        replica, primary_id = self._join(), _id_of(primary)
        self._wait_until_whole()
        ask(replica, "CLUSTER", "REPLICATE", primary_id)
        wait_for_replica(primary)
        for node in self.nodes:
            wait_until(lambda node=node: str(replica.port) in _replicas_known(node, primary_id))
        return replica

    def move_slot(self, key, meanwhile=lambda: None):
        """Move a key's slot as `redis-cli --cluster reshard` does, with a call halfway through."""
        slot, source = key_slot(key.encode()), self.owner_of(key)
        primaries = [node for node in self.nodes if is_primary(node)]
        target = next(node for node in primaries if node is not source)
        ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", _id_of(source))
        ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", _id_of(target))
        migrate = "MIGRATE", HOST, target.port, "", 0, 20_000, "KEYS"
        keys = ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 1_000_000)
        ask(source, *migrate, *[other for other in keys if other != key][::2])
        meanwhile()
        while keys := ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 100):
            ask(source, *migrate, *keys)
        for node in dict.fromkeys([target, source, *primaries]):
            ask(node, "CLUSTER", "SETSLOT", slot, "NODE", _id_of(target))

    def _set_up(self):
        for shard in range(3):
            slots = shard * _SLOTS // 3, (shard + 1) * _SLOTS // 3 - 1
            ask(self._join(epoch=shard + 1), "CLUSTER", "ADDSLOTSRANGE", *slots)
        self.url = self.nodes[0].url
        self._wait_until_whole()

    def _join(self, epoch=0):
        bus_port = free_port()
        node = self._add_node("--cluster-enabled", "yes", "--cluster-port", bus_port)
        if epoch:
            ask(node, "CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for other in self.nodes[:-1]:
            ask(other, "CLUSTER", "MEET", HOST, node.port, bus_port)
        return node

    def _wait_until_whole(self):
        def is_whole(node):
            if "loading:1" in ask(node, "INFO", "persistence"):
                return False
            known = ask(node, "CLUSTER", "NODES")
            is_ok = "cluster_state:ok" in ask(node, "CLUSTER", "INFO")
            return is_ok and known.count("\n") == len(self.nodes) and "handshake" not in known

        wait_until(lambda: all(map(is_whole, self.nodes)), 60, 0.05)


class RedisSentinel(_Servers):
    """A primary, its replica, and two sentinels, which stay up when those stop."""

    NAME = "turns"
    PASSWORD = "sentinel-secret"

    def fail_over(self):
        """Have the last sentinel promote the replica, and return once it names the new primary."""
        before = self._primary_port()
        wait_until(self._knows_the_replica)
        self._ask_last("FAILOVER")
        wait_until(lambda: self._primary_port() != before)

    def _set_up(self):
        primary = self._add_node()
        self._add_node("--replicaof", HOST, primary.port)
        wait_for_replica(primary)
        self.sentinels = [self._add_sentinel(primary) for _ in range(2)]
        hosts = ",".join(f"{HOST}:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis://{hosts}?sentinel={self.NAME}&sentinel_password={self.PASSWORD}"

    def _add_sentinel(self, primary):
        port = free_port()
        config = self._directory / f"sentinel-{port}.conf"
        config.write_text(
            f"port {port}\nbind {HOST}\ndir {self._directory}\nrequirepass {self.PASSWORD}\n"
            f"sentinel monitor {self.NAME} {HOST} {primary.port} 2\n"
        )
        command = [program("redis-server"), config, "--sentinel"]
        return self._stack.enter_context(Server(command, port, scheme="redis"))

    def _ask_last(self, command):
        return ask(self.sentinels[-1], "SENTINEL", command, self.NAME, password=self.PASSWORD)

    def _primary_port(self):
        return self._ask_last("GET-MASTER-ADDR-BY-NAME")[1]

    def _knows_the_replica(self):
        return any({"slave", "ok"} <= set(fields) for fields in self._ask_last("REPLICAS"))


def _id_of(node):
    return ask(node, "CLUSTER", "MYID")


def _replicas_known(node, primary_id):
    return " ".join(ask(node, "CLUSTER", "REPLICAS", primary_id))
