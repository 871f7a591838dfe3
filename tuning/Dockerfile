# From the repository's root: docker build -f tuning/Dockerfile -t lepus .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local

FROM debian:bookworm-slim
# The certificates are for login servers, and curl is for the probes of Bitnami's chart.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates curl \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/lepus /usr/local/bin/lepus-loadgen /usr/local/bin/

# The user id, the paths and the tools' names are those of RabbitMQ's image, so its mounts and probes still fit.
# Through a published port no client is on loopback, so guest is admitted from anywhere, as it is there.
RUN groupadd --system --gid 999 lepus \
 && useradd --system --uid 999 --gid lepus --home-dir /var/lib/rabbitmq lepus \
 && install -d -o lepus -g lepus /var/lib/rabbitmq \
 && install -d -o lepus -g lepus /etc/rabbitmq /etc/rabbitmq/conf.d \
 && touch /etc/rabbitmq/rabbitmq.conf \
 && echo 'loopback_users.guest = false' >/etc/rabbitmq/conf.d/10-defaults.conf \
 && for tool in rabbitmqctl rabbitmq-diagnostics rabbitmq-plugins rabbitmq-queues rabbitmq-upgrade; do \
      ln -s lepus "/usr/local/bin/$tool"; \
    done

ENV RABBITMQ_CONFIG_FILE=/etc/rabbitmq/rabbitmq.conf RABBITMQ_MNESIA_BASE=/var/lib/rabbitmq
ENV RABBITMQ_ENABLED_PLUGINS_FILE=/etc/rabbitmq/enabled_plugins HOME=/var/lib/rabbitmq
# A published port cannot reach metrics on loopback. This is the default for prometheus.tcp.ip, which a file can narrow.
ENV LEPUS_PROMETHEUS_IP=::
USER 999:999
VOLUME /var/lib/rabbitmq
EXPOSE 5671 5672 15671 15672 15691 15692
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["lepus", "ctl", "check_running"]
CMD ["lepus", "serve"]
