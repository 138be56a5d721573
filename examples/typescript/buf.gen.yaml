version: v2
clean: true
inputs:
  - directory: ../../protos
plugins: # package-lock.json pins it
  - local: node_modules/.bin/protoc-gen-ts_proto
    out: src/gen
    strategy: all
    opt: [outputServices=grpc-js, env=node, importSuffix=.js, outputJsonMethods=false]
