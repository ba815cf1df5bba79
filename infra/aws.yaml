AWSTemplateFormatVersion: "2010-09-09"
Description: The store, roles, security group and launch template that cmi's ray_cluster.yaml names.

Parameters:
  VpcId:
    Type: AWS::EC2::VPC::Id
    Description: A VPC with public subnets, such as the default one.
  AdminCidr:
    Type: String
    Description: The addresses that may reach SSH, such as 203.0.113.7/32.
    AllowedPattern: ^(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])$
    ConstraintDescription: must be an IPv4 range no wider than /16
  ImageId:
    Type: AWS::EC2::Image::Id
    Description: A Deep Learning Base OSS Nvidia Driver GPU AMI (Amazon Linux 2023), with driver 580 or newer.
  DataBucket:
    Type: String
    Description: The name of the existing bucket with the images. Nodes can only read it.
    AllowedPattern: ^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$
  StoreBucket:
    Type: String
    Description: The name of a new bucket for shards, checkpoints and models.
    AllowedPattern: ^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$

Resources:
  Store:
    Type: AWS::S3::Bucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: !Ref StoreBucket
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          # A node that dies in mid-upload leaves parts that are billed, but that no listing of objects shows.
          - Id: abort-abandoned-uploads
            Status: Enabled
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 }

  # A managed policy, so that a role for Kubernetes pods can share it.
  StoragePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: cmi-storage
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ListData
            Effect: Allow
            Action: [s3:ListBucket]
            Resource: [!Sub "arn:${AWS::Partition}:s3:::${DataBucket}"]
          - Sid: ReadData
            Effect: Allow
            Action: [s3:GetObject]
            Resource: [!Sub "arn:${AWS::Partition}:s3:::${DataBucket}/*"]
          - Sid: ListStore
            Effect: Allow
            Action: [s3:ListBucket, s3:ListBucketMultipartUploads]
            Resource: [!Sub "arn:${AWS::Partition}:s3:::${StoreBucket}"]
          - Sid: UseStore
            Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: [!Sub "arn:${AWS::Partition}:s3:::${StoreBucket}/*"]

  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: cmi nodes. SSH from the administrator, and anything from each other.
      VpcId: !Ref VpcId
      SecurityGroupIngress:
        - { IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: !Ref AdminCidr }

  # Ray and NCCL choose their ports at random.
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !GetAtt Nodes.GroupId
      SourceSecurityGroupId: !GetAtt Nodes.GroupId
      IpProtocol: "-1"

  # Ray finds this by name, so ray_cluster.yaml needs no ID from your account.
  NodeTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: cmi-node
      LaunchTemplateData:
        ImageId: !Ref ImageId
        SecurityGroupIds: [!GetAtt Nodes.GroupId]

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }

  AutoscalerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HeadRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # EC2 cannot limit this to resources.
          - Sid: Describe
            Effect: Allow
            Action: [ec2:DescribeInstances]
            Resource: ["*"]
          - Sid: LaunchIntoTheCluster
            Effect: Allow
            Action: [ec2:RunInstances]
            Resource: [!Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"]
            Condition:
              StringEquals: { "aws:RequestTag/ray-cluster-name": cmi, "ec2:MetadataHttpTokens": required }
          # A launch needs a right for each thing that it uses. These lack the cluster's tag.
          - Sid: LaunchWith
            Effect: Allow
            Action: [ec2:RunInstances]
            Resource:
              - !Sub "arn:${AWS::Partition}:ec2:${AWS::Region}::image/${ImageId}"
              - !Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:launch-template/${NodeTemplate}"
              - !Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Nodes.GroupId}"
              - !Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/cmi*"
              - !Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*"
              - !Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*"
              - !Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*"
              - !Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*"
          # Only at launch, or the head could adopt any instance by tagging it.
          - Sid: TagAtLaunch
            Effect: Allow
            Action: [ec2:CreateTags]
            Resource: [!Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"]
            Condition:
              StringEquals: { "ec2:CreateAction": RunInstances }
          - Sid: ManageTheCluster
            Effect: Allow
            Action: [ec2:CreateTags, ec2:TerminateInstances]
            Resource: [!Sub "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"]
            Condition:
              StringEquals: { "aws:ResourceTag/ray-cluster-name": cmi }
          - Sid: GiveWorkersTheirRole
            Effect: Allow
            Action: [iam:PassRole]
            Resource: [!GetAtt WorkerRole.Arn]
            Condition:
              StringEquals: { "iam:PassedToService": ec2.amazonaws.com }

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: cmi-head
      Roles: [!Ref HeadRole]

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: cmi-worker
      Roles: [!Ref WorkerRole]

Outputs:
  StoragePolicyArn:
    Description: Attach this to any other role that runs cmi.
    Value: !Ref StoragePolicy
  SecurityGroupId:
    Description: Let this group reach the MLflow server.
    Value: !GetAtt Nodes.GroupId
