# From the repository's root: docker build -f docs/kubernetes/Dockerfile -t fluxsched .
FROM python:3.13-slim AS build
COPY pyproject.toml README.md /source/
COPY fluxsched /source/fluxsched
RUN python -m venv /opt/fluxsched && /opt/fluxsched/bin/pip install --no-cache-dir '/source[kubernetes]'

FROM python:3.13-slim
COPY --from=build /opt/fluxsched /opt/fluxsched
RUN useradd --uid 10001 --no-create-home fluxsched && install -d -o fluxsched /var/lib/fluxsched
ENV PATH=/opt/fluxsched/bin:$PATH FLUXSCHED_STATE_DIR=/var/lib/fluxsched
USER 10001
ENTRYPOINT ["fluxsched"]
CMD ["serve", "--kubernetes"]
