"""A Celery application whose broker and result backend are both the broker at AMQP_URL."""

import os

from celery import Celery
from kombu import Queue


def create(url):
    app = Celery("shop", broker=url, backend="rpc://")
    app.conf.update(task_acks_late=True, task_queues=[Queue("celery"), Queue("urgent", max_priority=9)])

    @app.task(name="add", shared=False)
    def add(a, b):
        return a + b

    @app.task(name="flaky", bind=True, shared=False)
    def flaky(task):
        if task.request.retries < 2:
            raise task.retry(countdown=0.1)
        return task.request.retries

    return app


if __name__ == "__main__":
    worker = ["worker", "--hostname=worker@test", "--pool=prefork", "--concurrency=2", "--task-events"]
    create(os.environ["AMQP_URL"]).worker_main(worker)
