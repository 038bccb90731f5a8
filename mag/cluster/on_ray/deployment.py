"""The replicas as an application of Ray Serve, and the handle by which the front calls them."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from mag.cluster.layout import BoxResources, ReplicaLayout, lay_out
from mag.cluster.messages import Call, Failure, ResponsePart
from mag.cluster.on_ray.actor import CAUSE, VARIABLES, Actor
from mag.cluster.overview import NONE_READY
from mag.cluster.relay import LOST
from mag.engine import EngineOptions
from mag.errors import MagError, cause_of
from mag.server.errors import ApiError
from mag.version import __version__

log = logging.getLogger(__name__)

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_NAME = "replica"


class Deployment:
    """`Replicas` on the Ray cluster that this process is connected to."""

    def __init__(self) -> None:
        self._name = ""
        self._created: DeploymentHandle[Any] | None = None

    def create(
        self,
        name: str,
        layout: ReplicaLayout,
        options: EngineOptions,
        models: Sequence[str],
        variables: Mapping[str, str],
    ) -> None:
        """Returns while the replicas still load. It replaces an application of the same name."""
        application = serve.deployment(
            Actor,
            name=_NAME,
            num_replicas=layout.replicas,
            ray_actor_options={
                "num_cpus": layout.cpus,
                "num_gpus": layout.gpus,
                "runtime_env": {"env_vars": {**VARIABLES, **variables}},
            },
            request_router_config=RequestRouterConfig(request_router_class=_ROUTER),
            max_ongoing_requests=options.queue,  # past it, the router tries the next on the ring
            max_queued_requests=options.queue,
            max_constructor_retry_count=2,
            health_check_period_s=2,
            health_check_timeout_s=10,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config={"enable_access_log": False},
        ).bind(__version__, options, models, layout.cpus)
        serve.start(proxy_location="Disabled")  # Serve's own HTTP port would have no guards
        self._name = name
        serve.delete(name)  # what a front that was killed has left
        target = serve.RunTarget(application, name, route_prefix=None)
        (self._created,) = serve.run_many([target], wait_for_applications_running=False)

    def delete(self) -> None:
        """Waits for the replicas to save their prefixes. Other applications go on."""
        if self._name:
            serve.delete(self._name)
            if not ((status := serve.status()).applications or status.proxies):
                serve.shutdown()  # or the next to use Serve here would find it without proxies

    def check(self) -> bool:
        """Whether replicas have long waited for room. Raises once Serve has given up on them."""
        try:
            application = serve.status().applications.get(self._name)
        except (RayError, RayServeException) as error:
            raise MagError(f"the Ray cluster has gone: {cause_of(error)}") from error
        if application is None:
            raise MagError(f"the application {self._name} was deleted from the Ray cluster")
        told = "\n".join(each.message for each in application.deployments.values())
        if application.status == "DEPLOY_FAILED":
            told = told or application.message
            causes = re.findall(f"Error: {CAUSE}(.*)", told) or told.strip().splitlines()
            raise MagError(f"a replica did not start: {causes[-1]}")
        return "to be scheduled" in told

    async def answer(self, conversation: str, call: Call) -> AsyncGenerator[ResponsePart, None]:
        handle = self._handle.options(method_name="answer", session_id=conversation, stream=True)
        parts, ended = handle.remote(call), False
        try:
            with _as_api_errors():
                async for part in parts:
                    ended = part.last
                    yield part
        finally:
            if not ended:
                parts.cancel()

    async def is_foreign(self, path: str, model: str) -> bool:
        with _as_api_errors():
            answer: bool | Failure = await self._handle.is_foreign.remote(path, model)
        if isinstance(answer, Failure):
            raise answer.error()
        return answer

    def broadcast(self, seconds: float | None, method: str, *arguments: object) -> list[Any]:
        try:
            sent = self._handle.broadcast(method, *arguments)
            answers = sent.results(timeout_s=seconds, return_exceptions=True)
        except (ApiError, RayServeException):  # none is running
            return []
        except TimeoutError as error:
            return [error]
        return [each for each in answers if not isinstance(each, ActorDiedError)]

    @property
    def _handle(self) -> DeploymentHandle[Any]:
        if self._created is None:
            raise ApiError(503, NONE_READY)
        return self._created


def layout_for(replicas: int | None, device: str) -> ReplicaLayout:
    resources = (node["Resources"] for node in ray.nodes() if node["Alive"])
    nodes = [BoxResources(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]
    return lay_out(nodes, replicas, device)


@contextlib.contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except BackPressureError:
        raise ApiError(429, "every replica's queue is full: try again shortly") from None
    except (RayError, RayServeException) as error:
        log.debug("a call to a replica failed: %s", cause_of(error))
        raise ApiError(503, LOST) from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ApiError(503, LOST) from None  # Serve's word for a call that Ray has cancelled
