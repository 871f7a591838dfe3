# From this directory: LEPUS_PASSWORD=... docker compose up
name: lepus

services:
  lepus:
    build:
      context: ..
      dockerfile: tuning/Dockerfile
    hostname: lepus
    environment:
      RABBITMQ_DEFAULT_USER: admin
      RABBITMQ_DEFAULT_PASS: ${LEPUS_PASSWORD:?set LEPUS_PASSWORD to the password for admin}
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
      - 127.0.0.1:15692:15692
    volumes:
      - data:/var/lib/rabbitmq
    # Docker's own profile blocks io_uring. Without this one, the broker runs on epoll.
    security_opt:
      - seccomp=./seccomp.json
      - no-new-privileges:true
    cap_drop: [ALL]
    ulimits:
      memlock: 67108864
      nofile: 524288
    stop_grace_period: 2m
    restart: unless-stopped

volumes:
  data:
