// An agent whose skill counts to a number, and may then call another skill.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	pb "example.com/reach/gen/agentreach/v1"
	"example.com/reach/mesh"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var (
	channel  = mesh.Dial()
	registry = pb.NewRegistryServiceClient(channel)
	executor = pb.NewExecutorServiceClient(channel)
	agentID  = mesh.Must(registry.Discover(context.Background(), &pb.DiscoverRequest{})).Caller.Subject
)

type counter struct{ pb.AgentServiceServer }

func (counter) Execute(request *pb.ExecuteRequest, stream pb.AgentService_ExecuteServer) error {
	ctx, dispatch := stream.Context(), request.Dispatch
	send := func(report *pb.Report) error { return stream.Send(&pb.ExecuteResponse{Report: report}) }
	fail := func(reason, message string) error {
		return send(&pb.Report{Body: &pb.Report_Error{Error: &pb.Error{Reason: reason, Message: message}}})
	}
	if !mesh.Sent(ctx, registry, agentID, dispatch) {
		return send(&pb.Report{Body: &pb.Report_Refusal{Refusal: pb.Refusal_REFUSAL_UNAVAILABLE}})
	}
	var input struct {
		To   int32
		Then string
	}
	if json.Unmarshal([]byte(dispatch.PayloadJson), &input) != nil || input.To < 1 {
		return fail("INVALID_INPUT", `expected {"to": a number from 1, "then": an optional skill}`)
	}
	done, _ := strconv.Atoi(dispatch.CheckpointJson)
	for n := done + 1; n <= int(input.To); n++ {
		select {
		case <-ctx.Done(): // The task was cancelled, or has timed out.
			return ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
		send(&pb.Report{Body: &pb.Report_CheckpointJson{CheckpointJson: fmt.Sprint(n)}})
		progress := &pb.Progress{Fraction: float64(n) / float64(input.To), Message: fmt.Sprint(n)}
		send(&pb.Report{Body: &pb.Report_Progress{Progress: progress}})
	}
	output := map[string]any{"counted": input.To, "by": agentID}
	if input.Then != "" {
		task, err := call(ctx, input.Then, fmt.Sprintf(`{"to":%d}`, input.To), dispatch)
		if err != nil {
			return fail("SKILL_ERROR", status.Convert(err).Message())
		} else if task.Error != nil {
			return fail(task.Error.Reason, task.Error.Message)
		}
		output["then"] = json.RawMessage(task.OutputJson)
	}
	return send(&pb.Report{Body: &pb.Report_OutputJson{OutputJson: string(mesh.Must(json.Marshal(output)))}})
}

func call(ctx context.Context, skill, payload string, parent *pb.Dispatch) (*pb.Task, error) {
	submitted, err := executor.Submit(ctx, &pb.SubmitRequest{Skill: skill, PayloadJson: payload, ParentToken: parent.DispatchToken})
	task := submitted.GetTask()
	for err == nil && task.EndedAtMs == 0 {
		var got *pb.GetTaskResponse
		got, err = executor.GetTask(ctx, &pb.GetTaskRequest{TaskId: task.TaskId, WaitMs: 30_000})
		task = got.GetTask()
	}
	return task, err
}

func main() {
	stopping, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	listener := mesh.Must(net.Listen("tcp", "127.0.0.1:0"))
	server := grpc.NewServer(grpc.MaxRecvMsgSize(mesh.MaxMessageBytes))
	pb.RegisterAgentServiceServer(server, counter{})
	go server.Serve(listener)

	agent := &pb.Agent{AgentId: agentID, Endpoint: "grpc://" + listener.Addr().String(), Skills: []*pb.Skill{{
		Name: "count", Scope: pb.Scope_SCOPE_READ_ONLY, AllowedCallers: &pb.CallerList{Callers: []string{"visitor"}},
	}}}
	lease := mesh.Must(registry.Register(context.Background(), &pb.RegisterRequest{Agent: agent}))
	agent.InstanceId = lease.InstanceId
	fmt.Println(agentID, "is ready")

	interval := time.Duration(lease.HeartbeatIntervalMs) * time.Millisecond
	for beats := time.Tick(interval); stopping.Err() == nil; {
		select {
		case <-stopping.Done():
		case <-beats:
			ctx, cancel := context.WithTimeout(context.Background(), interval)
			_, err := registry.Heartbeat(ctx, &pb.HeartbeatRequest{InstanceId: agent.InstanceId})
			if status.Code(err) == codes.NotFound { // LEASE_LOST
				_, err = registry.Register(ctx, &pb.RegisterRequest{Agent: agent})
			}
			if cancel(); err != nil {
				log.Print("cannot renew the lease: ", err)
			}
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	registry.Deregister(ctx, &pb.DeregisterRequest{InstanceId: agent.InstanceId}) // Else the lease runs out.
	server.GracefulStop()
}
