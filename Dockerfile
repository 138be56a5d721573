# One image for every service, the `reach` command and Python agents.
FROM python:3.14-slim AS build
WORKDIR /src
ENV UV_PROJECT_ENVIRONMENT=/opt/reach UV_PYTHON_DOWNLOADS=never
RUN pip install --no-cache-dir uv
# The dependencies come first, so that their layer outlives a change of the source.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-default-groups --all-extras --no-install-project
COPY . .
RUN uv sync --locked --no-default-groups --all-extras --no-editable

FROM python:3.14-slim
COPY --from=build /opt/reach /opt/reach
ENV PATH=/opt/reach/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp
USER 10001:10001
ENTRYPOINT ["reach"]
CMD ["--help"]
